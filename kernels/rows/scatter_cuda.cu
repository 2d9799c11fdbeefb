// A warp loads one segment of one token into registers and stores it to each of the token's rows,
// so x is read once and no warp waits for another. Segments are long only where a token has about
// one row, to keep enough bytes in flight, or has a mask's many slots to search.
#include "moed/kernels/core/cuda/values.cuh"
#include "moed/kernels/rows/row_map.cuh"
#include "moed/kernels/rows/scatter_stages.h"

namespace moed::internal {
namespace {

constexpr int kVectorRun = 16 * kWarpSize;  // bytes in one vector of every lane

// The three ways to hold a segment. Offsets and sizes are in bytes.
template <int kVectors>
struct AlignedSegment {
  static constexpr int kBytes = kVectors * kVectorRun;
  static constexpr bool kWeighs = false;
  static constexpr bool kStreams = true;

  __device__ __forceinline__ void Load(const uint8_t* from, int bytes) {
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      const int at = i * kVectorRun + Lane() * 16;
      if (at < bytes) vectors[i] = __ldcs(reinterpret_cast<const uint4*>(from + at));
    }
  }
  __device__ __forceinline__ void Store(uint8_t* to, int bytes, float /*weight*/) const {
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      const int at = i * kVectorRun + Lane() * 16;
      if (at < bytes) __stcs(reinterpret_cast<uint4*>(to + at), vectors[i]);
    }
  }

  uint4 vectors[kVectors];
};

// Each row has its own misalignment, so the segment waits in L1 and is shifted for each.
struct ShiftedSegment {
  static constexpr int kVectors = 4;
  static constexpr int kBytes = kVectors * kVectorRun;
  static constexpr bool kWeighs = false;
  static constexpr bool kStreams = false;

  __device__ __forceinline__ void Load(const uint8_t* from, int /*bytes*/) { source = from; }
  __device__ __forceinline__ void Store(uint8_t* to, int bytes, float /*weight*/) const {
    CopyRun<kVectors>(to, source, bytes);
  }

  const uint8_t* source;
};

template <class T, bool kAligned>
struct WeighedSegment {
  using Part = Fragment<T, kAligned>;
  static constexpr int kParts = 2;
  static constexpr int kBytes = kParts * kVectorRun;
  static constexpr bool kWeighs = true;
  static constexpr bool kStreams = false;

  __device__ __forceinline__ void Load(const uint8_t* from, int bytes) {
#pragma unroll
    for (int i = 0; i < kParts; ++i) {
      parts[i].Load(reinterpret_cast<const T*>(from), i * Part::kRun, bytes / sizeof(T));
    }
  }
  __device__ __forceinline__ void Store(uint8_t* to, int bytes, float weight) const {
#pragma unroll
    for (int i = 0; i < kParts; ++i) {
      float values[Part::kSize];
      parts[i].ToFloats(values);
#pragma unroll
      for (float& value : values) value *= weight;
      Part::Store(values, reinterpret_cast<T*>(to), i * Part::kRun, bytes / sizeof(T));
    }
  }

  Part parts[kParts];
};

template <Fan kFan>
__device__ __forceinline__ void CopyScales(const ScatterStage& stage, int64_t token,
                                           const SlotBatch<kFan>& batch) {
  const RowMap& map = stage.map;
  const int64_t pitch = map.ScalePitch();
  for (int first = 0; first < map.scale_words; first += kWarpSize) {
    const int word = first + Lane();
    const bool inside = word < map.scale_words;
    const uint32_t scale = inside ? stage.x_scales[token * map.scale_words + word] : 0;
    batch.ForEachRow([&](int /*lane*/, int row) {
      if (inside) map.scales[map.ScaleAt(row, word, pitch)] = scale;
    });
  }
}

struct RowsAlone {
  static MOED_HOST_DEVICE void Fix(ScatterStage& stage, auto& fix) {
    FixCommonMap(stage.map, fix);
    fix(stage.map.slot_rows.data, Present());
    fix(stage.map.scales, nullptr);
    fix(stage.y, Present());
  }
};

template <class Segment, Fan kFan, class Preset>
__global__ void __launch_bounds__(256)
    ScatterKernel(const __grid_constant__ ScatterStage given, const __grid_constant__ RowGrid grid,
                  int row_bytes) {
  const ScatterStage stage = Fixed<Preset>(given);
  const RowMap& map = stage.map;
  if (blockIdx.x >= grid.item_blocks) return FinishRows(map, grid, stage.y, row_bytes);
  if (GridWarp() >= grid.items) return;
  const uint32_t token = grid.segments.Quotient(GridWarp());
  const uint32_t segment = GridWarp() - token * grid.segments.value();
  const int offset = segment * Segment::kBytes;
  const int bytes = min(row_bytes - offset, Segment::kBytes);
  const uint8_t* from = static_cast<const uint8_t*>(stage.x) + int64_t{token} * row_bytes + offset;
  const int slots = map.slots_per_token;
  if (Lane() * 128 < bytes) PrefetchIfEarly(map, from + Lane() * 128);
  grid.waves.FetchFirst(GridWarp());
  AwaitPreviousKernel();
  if (map.sparse && !HasAnyRow(map, token * slots, slots)) return;
  grid.waves.FetchNext(GridWarp());

  Segment held;
  held.Load(from, bytes);
  int done = 0;
  do {
    const SlotBatch<kFan> batch =
        NextBatch<kFan>(map, token * slots, slots, done,
                        Segment::kWeighs || (segment == 0 && map.row_weights != nullptr));
    batch.ForEachRow([&](int lane, int64_t row) {
      held.Store(static_cast<uint8_t*>(stage.y) + offset + row * row_bytes, bytes,
                 Segment::kWeighs ? batch.Of(lane, batch.weight) : 1);
    });
    if (segment == 0) batch.StoreRowWeights(map);
    if (segment == grid.segments.value() - 1 && map.scales != nullptr)
      CopyScales(stage, token, batch);
  } while (kFan == Fan::kMany && done < slots);
}

template <class Segment, Fan kFan = Fan::kMany, class Preset = AnyCall>
void Scatter(const ScatterStage& stage, int row_bytes, CudaQueue& queue) {
  RowGrid grid(stage.map, stage.map.tokens, std::max(CeilDiv(row_bytes, Segment::kBytes), 1), 4);
  if (Segment::kStreams) grid.waves = Waves(stage.map, stage.x, row_bytes, grid.segments.value());
  Grid shape = grid.grid();
  shape.blocks_per_sm = ScatterBlocksPerSm(stage.map, row_bytes);
  Launch(queue, ScatterKernel<Segment, kFan, Preset>, shape, stage, grid, row_bytes);
}

template <int kVectors>
void ScatterAligned(const ScatterStage& stage, int row_bytes, CudaQueue& queue) {
  using Segment = AlignedSegment<kVectors>;
  if (stage.map.slots_per_token > kFewSlots || !Matches<RowsAlone>(stage)) {
    return Scatter<Segment>(stage, row_bytes, queue);
  }
  Scatter<Segment, Fan::kFew, RowsAlone>(stage, row_bytes, queue);
}

__global__ void InvertKernel(const __grid_constant__ InvertStage stage) {
  AwaitPreviousKernel();
  const RowMap& map = stage.map;
  if (GridThread() >= stage.slots()) return;
  const int slot = GridThread();
  const int row = map.Row(slot);
  if (row >= 0 && atomicMax(stage.row_tokens + row, slot / map.slots_per_token) >= 0) {
    Report(map.status, Fault::kPlanMismatch, row);
  }
}

}  // namespace

void RunOnCuda(const ScatterStage& stage, CudaQueue& queue) {
  const int row_bytes = stage.y == nullptr ? 0 : stage.width * SizeOf(stage.dtype);
  const bool aligned = AlignedTo16(row_bytes, stage.x, stage.y);
  if (stage.map.weigh_input) {
    WithFloatType(stage.dtype, [&]<class T>(T) {
      aligned ? Scatter<WeighedSegment<T, true>>(stage, row_bytes, queue)
              : Scatter<WeighedSegment<T, false>>(stage, row_bytes, queue);
    });
    return;
  }
  if (!aligned) return Scatter<ShiftedSegment>(stage, row_bytes, queue);
  const RowMap& map = stage.map;
  const bool fills_gpu = int64_t{map.tokens} * row_bytes >= 2 << 20;
  fills_gpu && (map.sparse || map.slots_per_token == 1 || map.slots_per_token > kWarpSize)
      ? ScatterAligned<4>(stage, row_bytes, queue)
      : ScatterAligned<1>(stage, row_bytes, queue);
}

void RunOnCuda(const InvertStage& stage, CudaQueue& queue) {
  Fill(queue, stage.row_tokens, stage.map.rows, -1);
  Launch(queue, InvertKernel, {CeilDiv<int64_t>(stage.slots(), 256), 256}, stage);
}

}  // namespace moed::internal
