// Multiplies a few tokens by a run of one expert's outputs. A sum takes its terms in the same order
// however many tokens and outputs are computed beside it.
#if defined(MOED_PRODUCTS_CPU_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef MOED_PRODUCTS_CPU_INL_H_
#undef MOED_PRODUCTS_CPU_INL_H_
#else
#define MOED_PRODUCTS_CPU_INL_H_
#endif

#include "moed/kernels/core/cpu/scratch.h"
#include "moed/kernels/experts/formats/fp8_cpu-inl.h"
#include "moed/kernels/experts/formats/int4_cpu-inl.h"
#include "moed/kernels/experts/formats/mxfp4_cpu-inl.h"
#include "moed/kernels/experts/formats/nvfp4_cpu-inl.h"
#include "moed/kernels/experts/integer_products_cpu-inl.h"

HWY_BEFORE_NAMESPACE();
namespace moed::internal::HWY_NAMESPACE {

// The sums of a block, its decoded weights and a token's values all stay in registers.
constexpr int kBlockOutputs = kLanes == 16 ? 4 : 2;
constexpr int kBlockTokens = 4;
// With one token, fewer sums than this would each wait for their own last addition.
constexpr int kOutputsForOneToken = kMostBlockOutputs;

struct Products {
  static constexpr int kNoNext = -1;

  const Matrices& matrices;
  int expert;
  int first_output;
  int outputs;
  int next_output;  // where the same thread will go on
  // Rows as the Multiplier's `prepare` leaves them.
  const float* tokens;
  int64_t token_pitch;
  int token_count;
  // A row for each token, with room for `outputs` rounded up to a vector and to a block.
  float* sums;
  int64_t sum_pitch;
};

// `ahead` is how many bytes past each load to prefetch.
template <class Format, int kOutputs, int kTokens>
HWY_NOINLINE void MultiplyBlock(const WeightRow* rows, int inputs, int64_t ahead,
                                const float* tokens, int64_t token_pitch, float* to,
                                int64_t sum_pitch) {
  constexpr int kStepBytes = kPairValues * Format::kBits / 8;
  Floats sums[kOutputs][kTokens];
  for (auto& of_row : sums) {
    for (Floats& sum : of_row) sum = hn::Zero(kFloats);
  }
  Pair weights[kOutputs];
  const auto add_step = [&](int input) HWY_ATTR {
#pragma GCC unroll 4
    for (int t = 0; t < kTokens; ++t) {
      const Floats even = hn::Load(kFloats, tokens + t * token_pitch + input);
      const Floats odd = hn::Load(kFloats, tokens + t * token_pitch + input + kLanes);
#pragma GCC unroll 4
      for (int r = 0; r < kOutputs; ++r) {
        sums[r][t] = hn::MulAdd(weights[r].odd, odd, hn::MulAdd(weights[r].even, even, sums[r][t]));
      }
    }
  };
  int input = 0;
  int64_t at = 0;
  for (; input + kPairValues <= inputs; input += kPairValues, at += kStepBytes) {
#pragma GCC unroll 4
    for (int r = 0; r < kOutputs; ++r) {
      for (int line = 0; line < kStepBytes; line += kCacheLine) {
        __builtin_prefetch(rows[r].values + at + line + ahead, 0, 2);
      }
      weights[r] = Format::Decode(rows[r].values + at, rows[r], input);
    }
    add_step(input);
  }
  if (input < inputs) {
#pragma GCC unroll 4
    for (int r = 0; r < kOutputs; ++r) {
      HWY_ALIGN std::byte padded[kStepBytes] = {};
      std::memcpy(padded, rows[r].values + at, (inputs - input) * size_t{Format::kBits} / 8);
      weights[r] = Format::Decode(padded, rows[r], input);
    }
    add_step(input);
  }
#pragma GCC unroll 4
  for (int t = 0; t < kTokens; ++t) {
#pragma GCC unroll 4
    for (int r = 0; r < kOutputs; ++r) {
      to[t * sum_pitch + r] = hn::GetLane(hn::SumOfLanes(kFloats, sums[r][t]));
    }
  }
}

template <class Format, int kOutputs, int kTokens>
constexpr auto BlockOf() {
  if constexpr (requires { Format::Prepare; }) {
    return &Format::template Multiply<kOutputs, kTokens>;
  } else {
    return &MultiplyBlock<Format, kOutputs, kTokens>;
  }
}

// A block of 4-bit rows is too short to cover the memory's latency, as measured on an EPYC.
inline int NibbleRowsAhead(const Matrices& matrices) {
  constexpr int kLeastBytesAhead = 8 << 10;
  return RoundUp(CeilDiv(kLeastBytesAhead, matrices.inputs / 2), kMostBlockOutputs);
}

// Asks for the 4-bit rows that come before the first that MultiplyBlocks prefetches.
inline void PrefetchFirstRows(const Matrices& matrices, int expert, int output) {
  const int64_t row = int64_t{expert} * matrices.outputs + output;
  const int rows = std::min(NibbleRowsAhead(matrices), matrices.outputs - output);
  const int64_t row_bytes = matrices.inputs / 2;
  PrefetchGroups(matrices, row, rows);
  Prefetch(matrices.values, row * row_bytes, rows * row_bytes);
}

// For matrices [E, out, in]. A block's weights come from memory for the first tokens, while the
// next block's are prefetched, and from the cache for the others.
template <class Format, int kOutputs, int... kTokens>
void MultiplyBlocks(const Products& job) {
  static constexpr std::array kBlocks = {BlockOf<Format, kOutputs, kTokens>()...};
  constexpr int kMostTokens = sizeof...(kTokens);
  const Matrices& matrices = job.matrices;
  const int64_t row_bytes = int64_t{matrices.inputs} * Format::kBits / 8;
  const auto* values = static_cast<const std::byte*>(matrices.values) +
                       int64_t{job.expert} * matrices.outputs * row_bytes;
  const int rows_ahead = Format::kBits == 4 ? NibbleRowsAhead(matrices) : kOutputs;
  const typename Format::Scales scales{matrices};
  for (int done = 0; done < job.outputs; done += kOutputs) {
    const int first = job.first_output + done;
    const int count = std::min(kOutputs, job.outputs - done);
    WeightRow rows[kOutputs];
    scales.Find(job.expert, first, std::span(rows, count));
    for (int r = 0; r < kOutputs; ++r) {
      rows[r].values = values + (first + r) * row_bytes;
      if (r >= count) rows[r] = rows[0];
    }
    int coming = first + rows_ahead;
    if (const int beyond = done + rows_ahead - job.outputs; beyond >= 0) {
      coming = job.next_output == Products::kNoNext ? first : job.next_output + beyond;
    }
    if constexpr (Format::kBits == 4) {
      PrefetchGroups(matrices, int64_t{job.expert} * matrices.outputs + coming, kOutputs);
    }
    for (int token = 0; token < job.token_count; token += kMostTokens) {
      const int64_t ahead = token == 0 ? (coming - first) * row_bytes : 0;
      kBlocks[std::min(kMostTokens, job.token_count - token) - 1](
          rows, matrices.inputs, ahead, job.tokens + token * job.token_pitch, job.token_pitch,
          job.sums + token * job.sum_pitch + done, job.sum_pitch);
    }
  }
}

template <class Format>
void MultiplyRows(const Products& job) {
  if (job.token_count == 1) return MultiplyBlocks<Format, kOutputsForOneToken, 1>(job);
  MultiplyBlocks<Format, kBlockOutputs, 1, 2, 3, kBlockTokens>(job);
}

template <DType kType, int kInputs>
HWY_INLINE void AddInputs(const Products& job, int input) {
  const Matrices& matrices = job.matrices;
  const int64_t first =
      (int64_t{job.expert} * matrices.inputs + input) * matrices.outputs + job.first_output;
  for (int done = 0; done < job.outputs; done += kLanes) {
    Floats weights[kInputs];
#pragma GCC unroll 8
    for (int i = 0; i < kInputs; ++i) {
      const int64_t at = first + int64_t{i} * matrices.outputs + done;
      weights[i] = done + kLanes <= job.outputs
                       ? LoadFloats<kType>(matrices.values, at)
                       : LoadLastFloats<kType>(matrices.values, at, job.outputs - done);
    }
    for (int token = 0; token < job.token_count; ++token) {
      const float* values = job.tokens + token * job.token_pitch + input;
      float* to = job.sums + token * job.sum_pitch + done;
      Floats sum = input == 0 ? hn::Zero(kFloats) : hn::LoadU(kFloats, to);
#pragma GCC unroll 8
      for (int i = 0; i < kInputs; ++i) sum = hn::MulAdd(weights[i], Splat(values[i]), sum);
      hn::StoreU(sum, kFloats, to);
    }
  }
}

// For matrices [E, in, out], and tokens in their own order.
template <DType kType>
void MultiplyColumns(const Products& job) {
  constexpr int kInputsAtOnce = 8;
  int input = 0;
  for (; input + kInputsAtOnce <= job.matrices.inputs; input += kInputsAtOnce) {
    AddInputs<kType, kInputsAtOnce>(job, input);
  }
  for (; input < job.matrices.inputs; ++input) AddInputs<kType, 1>(job, input);
}

// The longest step of any format.
constexpr int kTokenPadding = kRunInputs * kLanes;

struct Multiplier {
  void (*multiply)(const Products&);
  // Optional. Rearranges an F32 token, which has zeros up to a multiple of kTokenPadding.
  void (*prepare)(float* token, int width) = nullptr;
  // Optional. Lets the first weights arrive while the tokens are prepared.
  void (*start)(const Matrices& matrices, int expert, int output) = nullptr;
};

inline void UnzipToken(float* token, int width) {
  for (int i = 0; i < width; i += kPairValues) {
    const auto [even, odd] =
        Unzip(hn::Load(kFloats, token + i), hn::Load(kFloats, token + i + kLanes));
    hn::Store(even, kFloats, token + i);
    hn::Store(odd, kFloats, token + i + kLanes);
  }
}

template <class Format>
constexpr Multiplier kRowMultiplier{MultiplyRows<Format>, Format::kUnzipped ? UnzipToken : nullptr};

template <DType kType>
Multiplier FloatMultiplier(bool transposed) {
  return transposed ? Multiplier{MultiplyColumns<kType>} : kRowMultiplier<FloatFormat<kType>>;
}

template <class Format>
constexpr Multiplier kIntegerMultiplier{MultiplyRows<Format>, Format::Prepare, PrefetchFirstRows};

template <class Format>
Multiplier NibbleMultiplier([[maybe_unused]] const Operand& source) {
#if HWY_TARGET == HWY_AVX2 || HWY_TARGET == HWY_AVX3
  if (source.dtype != DType::kBF16) return kIntegerMultiplier<IntegerProducts<Format, 2>>;
#if HWY_TARGET == HWY_AVX3
  if (__builtin_cpu_supports("avx512vnni")) {
    using Kernel = IntegerProducts<Format, 1, true>;
    Multiplier multiplier = kIntegerMultiplier<Kernel>;
    // Six tokens at once unpack the codes less often, and load the tokens more often. That is a
    // tenth faster on Emerald Rapids, and a tenth slower on Zen 5, which has twice the vector
    // units.
    if (__builtin_cpu_is("intel")) {
      multiplier.multiply = MultiplyBlocks<Kernel, kBlockOutputs, 1, 2, 3, 4, 5, 6>;
    }
    return multiplier;
  }
#endif
  return kIntegerMultiplier<IntegerProducts<Format, 1>>;
#else
  return kRowMultiplier<DecodedNibbles<Format>>;
#endif
}

inline Multiplier MultiplierOf(const ProjectStage& stage) {
  const Matrices& matrices = stage.matrices;
  switch (matrices.format()) {
    case WeightFormat::kFp8:
      return kRowMultiplier<Fp8Format>;
    case WeightFormat::kMxfp4:
      return NibbleMultiplier<Mxfp4Format>(stage.source);
    case WeightFormat::kNvfp4:
      return NibbleMultiplier<Nvfp4Format>(stage.source);
    case WeightFormat::kInt4:
      return matrices.zero_points != nullptr ? NibbleMultiplier<Int4Format<true>>(stage.source)
                                             : NibbleMultiplier<Int4Format<false>>(stage.source);
    case WeightFormat::kFloats:
      break;
  }
  return MOED_FOR_FLOAT_TYPE(matrices.dtype, FloatMultiplier, matrices.transposed);
}

}  // namespace moed::internal::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
