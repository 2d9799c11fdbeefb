// A warp sums one segment of one token. It starts the loads of several rows before it uses any,
// and then adds them in slot order. With few rows to a token, segments are longer, to keep as many
// bytes in flight.
#include "moed/kernels/core/cuda/values.cuh"
#include "moed/kernels/rows/row_map.cuh"
#include "moed/kernels/unpermute/unpermute_stages.h"

namespace moed::internal {
namespace {

template <class Part, int kParts>
struct Sums {
  __device__ __forceinline__ void Add(const Part* parts, float weight) {
#pragma unroll
    for (int p = 0; p < kParts; ++p) {
      float terms[Part::kSize];
      parts[p].ToFloats(terms);
#pragma unroll
      for (int i = 0; i < Part::kSize; ++i) values[p][i] = fmaf(weight, terms[i], values[p][i]);
    }
  }

  float values[kParts][Part::kSize] = {};
};

template <class T, class Part, int kParts>
__device__ __forceinline__ void LoadParts(const void* rows, int64_t row, int first, int width,
                                          Part (&parts)[kParts]) {
#pragma unroll
  for (int p = 0; p < kParts; ++p) {
    parts[p].Load(static_cast<const T*>(rows) + row * width, first + p * Part::kRun, width);
  }
}

template <class T, class Part, int kParts>
__device__ __forceinline__ void AddResidual(const CombineStage& stage, int64_t token, int first,
                                            Sums<Part, kParts>& sums) {
  const float weight = stage.residual_weights ? stage.residual_weights[token] : 1;
  if (stage.residual.dtype == stage.dtype) {
    Part parts[kParts];
    LoadParts<T>(stage.residual.data, token, first, stage.width, parts);
    sums.Add(parts, weight);
    return;
  }
#pragma unroll
  for (int p = 0; p < kParts; ++p) {
#pragma unroll
    for (int i = 0; i < Part::kSize; ++i) {
      const int column = Part::Column(first + p * Part::kRun, i);
      if (column >= stage.width) continue;
      float& sum = sums.values[p][i];
      sum = fmaf(weight, stage.residual[token * stage.width + column], sum);
    }
  }
}

// Adds the rows of a batch's next kRowsInFlight slots: with kMany, those of `lanes`, which loses
// them.
template <class T, int kRowsInFlight, Fan kFan, class Part, int kParts>
__device__ __forceinline__ void AddRows(const CombineStage& stage, const SlotBatch<kFan>& batch,
                                        unsigned& lanes, int first, Sums<Part, kParts>& sums) {
  Part parts[kRowsInFlight][kParts];
  int owners[kRowsInFlight];
#pragma unroll
  for (int r = 0; r < kRowsInFlight; ++r) {
    owners[r] = kFan == Fan::kMany ? PopLane(lanes) : r;
    const int row = batch.Of(owners[r], batch.row);
    LoadParts<T>(stage.y, row, first, owners[r] >= 0 && row >= 0 ? stage.width : 0, parts[r]);
  }
  // A missing row reads as zeros, and adding -0 changes no sum, not even a sum of -0. The weights
  // come after the loads, which would otherwise wait for them.
  const float own_weight = batch.row >= 0 ? batch.weight : -0.0F;
#pragma unroll
  for (int r = 0; r < kRowsInFlight; ++r) {
    const float weight = batch.Of(owners[r], own_weight);
    sums.Add(parts[r], owners[r] >= 0 ? weight : -0.0F);
  }
}

template <class Part>
__device__ __forceinline__ void StoreF16(const float* values, __half* row, int first, int width) {
#pragma unroll
  for (int i = 0; i < Part::kSize; ++i) {
    if (Part::Column(first, i) < width) row[Part::Column(first, i)] = __float2half(values[i]);
  }
}

struct WeightedSum {
  static MOED_HOST_DEVICE void Fix(CombineStage& stage, auto& fix) {
    FixCommonMap(stage.map, fix);
    fix(stage.map.slot_rows.data, Present());
    fix(stage.map.weights.dtype, DType::kF32);
    fix(stage.residual.data, nullptr);
  }
};

// With Fan::kFew, a token has at most kRowsInFlight slots.
template <class T, bool kAligned, int kRowsInFlight, int kParts, Fan kFan, class Preset>
__global__ void __launch_bounds__(256, 4)
    CombineKernel(const __grid_constant__ CombineStage given, Divisor segments, uint32_t items) {
  using Part = Fragment<T, kAligned>;
  const CombineStage stage = Fixed<Preset>(given);
  if (GridWarp() >= items) return;
  const uint32_t token = segments.Quotient(GridWarp());
  const int first = (GridWarp() - token * segments.value()) * kParts * Part::kRun;
  const int slots = stage.map.slots_per_token;
  AwaitPreviousKernel();

  Sums<Part, kParts> sums;
  int done = 0;
  do {
    const SlotBatch<kFan> batch = NextBatch<kFan>(stage.map, token * slots, slots, done, true);
    unsigned lanes = kFan == Fan::kMany ? batch.LanesWithRows() : 0;
    if (kFan == Fan::kMany && lanes == 0) continue;
    do {
      AddRows<T, kRowsInFlight>(stage, batch, lanes, first, sums);
    } while (lanes != 0);
  } while (kFan == Fan::kMany && done < slots);
  if (stage.residual) AddResidual<T>(stage, token, first, sums);

  const int64_t start = int64_t{token} * stage.width;
#pragma unroll
  for (int p = 0; p < kParts; ++p) {
    const int column = first + p * Part::kRun;
    if (stage.x_dtype == DType::kF32) {
      Part::Store(sums.values[p], static_cast<float*>(stage.x) + start, column, stage.width);
    } else if constexpr (std::is_same_v<T, float>) {
      StoreF16<Part>(sums.values[p], static_cast<__half*>(stage.x) + start, column, stage.width);
    } else {
      Part::Store(sums.values[p], static_cast<T*>(stage.x) + start, column, stage.width);
    }
  }
}

template <class T, bool kAligned, int kRowsInFlight, int kParts>
void Combine(const CombineStage& stage, CudaQueue& queue) {
  constexpr int kBlockWarps = 2;  // measured on the H100
  const int segments = CeilDiv(stage.width, kParts * Fragment<T, kAligned>::kRun);
  const int64_t items = int64_t{stage.map.tokens} * segments;
  auto* kernel = CombineKernel<T, kAligned, kRowsInFlight, kParts, Fan::kMany, AnyCall>;
  if constexpr (kAligned) {
    if (stage.map.slots_per_token <= kRowsInFlight && Matches<WeightedSum>(stage)) {
      kernel = CombineKernel<T, true, kRowsInFlight, kParts, Fan::kFew, WeightedSum>;
    }
  }
  Launch(queue, kernel, {CeilDiv(items, kBlockWarps), kBlockWarps * kWarpSize}, stage,
         Divisor(segments), items);
}

}  // namespace

void RunOnCuda(const CombineStage& stage, CudaQueue& queue) {
  const RowMap& map = stage.map;
  const bool aligned = AlignedTo16(int64_t{stage.width} * SizeOf(stage.dtype), stage.y, stage.x,
                                   stage.residual.data);
  const bool few_rows = map.slots_per_token <= 2 || map.rows <= int64_t{2} * map.tokens;
  WithFloatType(stage.dtype, [&]<class T>(T) {
    if (!aligned) return Combine<T, false, 4, 1>(stage, queue);
    if (few_rows) return Combine<T, true, 2, 2>(stage, queue);
    Combine<T, true, kFewSlots, 1>(stage, queue);
  });
}

}  // namespace moed::internal
