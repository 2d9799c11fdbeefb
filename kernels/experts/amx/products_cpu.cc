// A block is 32 rows of weights, or two tiles' worth. It meets the group's tokens 32 at a time,
// with four tiles of sums in registers, while the next block is prefetched.
#include "moed/kernels/experts/amx/products.h"

#ifdef __x86_64__

#include <asm/prctl.h>
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "moed/kernels/experts/amx/formats/bf16.h"
#include "moed/kernels/experts/amx/formats/fp8.h"
#include "moed/kernels/experts/amx/formats/int4.h"
#include "moed/kernels/experts/amx/formats/mxfp4.h"
#include "moed/kernels/experts/amx/formats/nvfp4.h"
#include "moed/kernels/experts/amx/token_tiles.h"

namespace moed::internal::amx {
namespace {

// The block of one half of the matrix, for the columns from `column` on. Past `end` it has no rows.
Rows BlockAt(const ProjectStage& stage, int bits, int expert, int half, int column, int end) {
  const Matrices& matrices = stage.matrices;
  const int64_t row_bytes = int64_t{matrices.inputs} * bits / 8;
  const int last = stage.OutputOf(end, half);
  const int first = std::min(stage.OutputOf(column, half), last);
  return {expert, first, std::min(last - first, kBlockRows), row_bytes,
          static_cast<const std::byte*>(matrices.values) +
              (int64_t{expert} * matrices.outputs + first) * row_bytes};
}

// Brings a block into the caches in equal parts.
template <int kBits>
class Prefetcher {
 public:
  Prefetcher(const Matrices& matrices, const Rows& block, int parts)
      : values_(block.values, block.count * block.row_bytes / kStreams, parts) {
    if constexpr (kBits != 4) return;
    // The scales of groups are too few for the hardware's prefetcher to pick up in time.
    const int64_t row_groups = matrices.inputs / matrices.group;
    const auto of_groups = [&](const void* all, int64_t size) {
      return Stream(static_cast<const std::byte*>(all) + block.First(matrices) * row_groups * size,
                    block.count * row_groups * size, parts);
    };
    scales_ = of_groups(matrices.scales, SizeOf(matrices.scale_dtype));
    if (matrices.zero_points != nullptr) zero_points_ = of_groups(matrices.zero_points, 1);
  }

  MOED_AMX_INLINE void Advance() {
    values_.template Advance<kStreams, 3>();
    if constexpr (kBits == 4) {
      scales_.template Advance<1, 2>();
      zero_points_.template Advance<1, 2>();
    }
  }

 private:
  static constexpr int kStreams = 4;  // which keep the most reads in flight

  struct Stream {
    Stream() = default;
    Stream(const std::byte* first, int64_t length, int parts)
        : at(first),
          end(first + length),
          bytes(length),
          part_bytes(RoundUp(CeilDiv<int64_t>(length, parts), kCacheLine)) {}

    // This one, and those of the same length that follow it.
    template <int kCount, int kLocality>
    MOED_AMX_INLINE void Advance() {
      for (const std::byte* stop = std::min(at + part_bytes, end); at < stop; at += kCacheLine) {
#pragma GCC unroll 4
        for (int i = 0; i < kCount; ++i) __builtin_prefetch(at + i * bytes, 0, kLocality);
      }
    }

    const std::byte* at = nullptr;
    const std::byte* end = nullptr;
    int64_t bytes = 0;
    int64_t part_bytes = 0;
  };

  Stream values_;
  Stream scales_;
  Stream zero_points_;
};

template <class Format>
class Multiplier {
 public:
  Multiplier(const Matrices& matrices, const TokenTiles& tokens)
      : matrices_(matrices),
        format_{matrices},
        passes_(CeilDiv(tokens.columns(), int64_t{2} * kTileColumns)),
        chunks_(CeilDiv(tokens.steps(), kChunkSteps)),
        decoded_(int64_t{passes_ == 1 ? 2 : chunks_} * kChunkSteps * kStepBytes) {}

  // Writes each token's sums from `sums` on.
  MOED_AMX_TARGET void Multiply(const Rows& block, const Rows& next, const TokenTiles& tokens,
                                float* sums) {
    Prefetcher<Format::kBits> prefetcher(matrices_, next, passes_ * tokens.steps());
    if constexpr (requires { format_.Start(block); }) format_.Start(block);
    for (int first = 0; first < tokens.columns(); first += 2 * kTileColumns) {
      if (first + kTileColumns < tokens.columns()) {
        Pass<2>(block, tokens, first, prefetcher);
        Write<2>(tokens, first + kTileColumns, sums);
        Write<3>(tokens, first + kTileColumns, sums + kTileRows);
      } else {
        Pass<1>(block, tokens, first, prefetcher);
      }
      Write<0>(tokens, first, sums);
      Write<1>(tokens, first, sums + kTileRows);
    }
  }

 private:
  // Rows that straddle cache lines load at half speed, so several passes are worth a copy.
  bool ServesAsStored(const Rows& block) const {
    const auto address = reinterpret_cast<uintptr_t>(block.values);
    return Format::kBits == 16 && block.count % kTileRows == 0 &&
           block.row_bytes % kTileRowBytes == 0 && (passes_ == 1 || address % kCacheLine == 0);
  }

  // A single pass keeps only two chunks, which stay in the L1 cache.
  std::byte* Chunk(unsigned chunk) const {
    return &decoded_[int64_t{passes_ == 1 ? chunk % 2 : chunk} * kChunkSteps * kStepBytes];
  }

  // The quarters of the block's chunks are numbered in turn.
  MOED_AMX_INLINE void Decode(const Rows& block, unsigned quarter) const {
    const Rows rows = block.Quarter(quarter % 4);
    const int chunk = quarter / 4;
    if (rows.count <= 0 || chunk >= chunks_) return;
    format_.Decode(rows, chunk * kChunkInputs,
                   Chunk(chunk) + int64_t{quarter % 4} * kStepBytes / 4);
  }

  // The first pass decodes a chunk ahead, since a tile cannot load what has only just been stored.
  // It does a quarter beside each step, so that the vector and the matrix units work at once.
  template <int kTokenTiles>
  MOED_AMX_TARGET void Pass(const Rows block, const TokenTiles& tokens, int first,
                            Prefetcher<Format::kBits>& shared_prefetcher) const {
    Prefetcher<Format::kBits> prefetcher = shared_prefetcher;
    const bool stored = ServesAsStored(block);
    const bool decodes = !stored && first == 0;
    const int64_t weight_pitch = stored ? block.row_bytes : kTileRowBytes;
    // A block of one tile takes it twice.
    const int64_t last_rows = block.count > kTileRows ? kTileRows * weight_pitch : 0;
    const int64_t step_bytes = stored ? kTileRowBytes : kStepBytes;
    const int second = first + (kTokenTiles - 1) * kTileColumns;
    const std::byte* inputs[] = {tokens.Start(first), tokens.Start(second)};
    const int64_t pitches[] = {tokens.Pitch(first), tokens.Pitch(second)};
    ZeroTile<0>();
    ZeroTile<1>();
    if constexpr (kTokenTiles == 2) {
      ZeroTile<2>();
      ZeroTile<3>();
    }
    for (int quarter = 0; decodes && quarter < 4; ++quarter) Decode(block, quarter);
    const std::byte* weights = block.values;
    for (int step = 0, steps = tokens.steps(); step < steps; ++step, weights += step_bytes) {
      if (!stored && step % kChunkSteps == 0) weights = Chunk(step / kChunkSteps);
      // Tiles are not renamed, so a load into one waits for the product that reads it.
      if (kTokenTiles == 1 && step % 2 == 1) {
        Step<2, 3, 7>(weights, last_rows, weight_pitch, inputs[0], pitches[0]);
      } else {
        Step<4, 5, 6>(weights, last_rows, weight_pitch, inputs[0], pitches[0]);
      }
      if constexpr (kTokenTiles == 2) {
        LoadTile<7>(inputs[1], pitches[1]);
        MultiplyTiles<2, 4, 7>();
        MultiplyTiles<3, 5, 7>();
      }
      for (int i = 0; i < 2; ++i) inputs[i] += kTileRows * pitches[i];
      prefetcher.Advance();
      if (decodes) Decode(block, step + 4);
    }
    shared_prefetcher = prefetcher;
  }

  template <int kFirstRows, int kLastRows, int kInputs>
  static MOED_AMX_INLINE void Step(const std::byte* weights, int64_t last_rows,
                                   int64_t weight_pitch, const std::byte* inputs,
                                   int64_t input_pitch) {
    LoadTile<kFirstRows>(weights, weight_pitch);
    LoadTile<kInputs>(inputs, input_pitch);
    MultiplyTiles<0, kFirstRows, kInputs>();
    LoadTile<kLastRows>(weights + last_rows, weight_pitch);
    MultiplyTiles<1, kLastRows, kInputs>();
  }

  template <int kTile>
  static MOED_AMX_TARGET void Write(const TokenTiles& tokens, int first, float* to) {
    __m512i sums[kTileRows];
    StoreTile<kTile>(sums);
    Transpose(sums);
    const int planes = tokens.planes();
    to += first / planes * ColumnSums::kPitch;
    for (int i = 0, end = std::min(tokens.columns() - first, kTileColumns); i < end; i += planes) {
      const __m512 sum = _mm512_castsi512_ps(sums[i]);
      _mm512_store_ps(to, planes == 1 ? sum : sum + _mm512_castsi512_ps(sums[i + 1]));
      to += ColumnSums::kPitch;
    }
  }

  const Matrices& matrices_;
  Format format_;
  int passes_;
  int chunks_;
  Scratch<std::byte> decoded_;
};

template <class Format>
MOED_AMX_TARGET void ProjectAs(const ProjectStage& stage, const RowGroup& group, int begin, int end,
                               absl::FunctionRef<void(const ColumnSums&)> store) {
  const Matrices& matrices = stage.matrices;
  const auto block_at = [&](int half, int column) {
    return BlockAt(stage, Format::kBits, group.expert, half, column, end);
  };
  Prefetcher<Format::kBits>(matrices, block_at(0, begin), 1).Advance();
  const TokenTiles tokens(stage.source, group.rows);
  tokens.Fill<Format>(stage, group, 0);
  std::optional<TokenTiles> up_tokens;
  if (HalvesDiffer(matrices, group.expert)) {
    up_tokens.emplace(stage.source, group.rows).Fill<Format>(stage, group, 1);
  }
  Multiplier<Format> multiplier(matrices, tokens);
  const Scratch<float> sums(group.rows * ColumnSums::kPitch);
  const int step = stage.gated() && stage.options.interleaved ? kBlockRows / 2 : kBlockRows;
  // Loads of rows that overlap straddle cache lines, which a few tokens can do without.
  constexpr unsigned kSumsAndInputs = 0b1100'0011;
  const Tiles tiles(tokens.columns() < kTileColumns ? kSumsAndInputs : 0, tokens.Pitch(0));
  for (int first = begin; first < end; first += ColumnSums::kMostColumns) {
    const int count = std::min(ColumnSums::kMostColumns, end - first);
    for (int column = first; column < first + count; column += step) {
      float* to = &sums[stage.OutputOf(column, 0) - stage.OutputOf(first, 0)];
      const Rows next = block_at(0, column + step);
      if (matrices.halves == 1) {
        multiplier.Multiply(block_at(0, column), next, tokens, to);
        continue;
      }
      const Rows up = block_at(1, column);
      multiplier.Multiply(block_at(0, column), up, tokens, to);
      multiplier.Multiply(up, next, up_tokens ? *up_tokens : tokens, to + ColumnSums::kMostColumns);
    }
    store({sums.data(), first, count});
  }
}

auto ProjectorOf(const Matrices& matrices) {
  switch (matrices.format()) {
    case WeightFormat::kFp8:
      return ProjectAs<Fp8Format>;
    case WeightFormat::kMxfp4:
      return ProjectAs<Mxfp4Format>;
    case WeightFormat::kNvfp4:
      return ProjectAs<Nvfp4Format>;
    case WeightFormat::kInt4:
      return matrices.zero_points != nullptr ? ProjectAs<Int4Format<true>>
                                             : ProjectAs<Int4Format<false>>;
    case WeightFormat::kFloats:
      break;
  }
  return ProjectAs<Bf16Format>;
}

}  // namespace

bool Usable() {
  static const bool usable = [] {
    constexpr int kTileData = 18;  // the number of this part of the processor's state
    unsigned a = 0, b = 0, c = 0, d = 0;
    return __get_cpuid_count(7, 0, &a, &b, &c, &d) != 0 && (d >> 22 & 1) != 0 &&
           __builtin_cpu_supports("avx512bf16") && __builtin_cpu_supports("avx512vbmi") &&
           syscall(SYS_arch_prctl, ARCH_REQ_XCOMP_PERM, kTileData) == 0;
  }();
  return usable;
}

void ProjectColumns(const ProjectStage& stage, const RowGroup& group, int begin, int end,
                    absl::FunctionRef<void(const ColumnSums&)> store) {
  ProjectorOf(stage.matrices)(stage, group, begin, end, store);
}

}  // namespace moed::internal::amx

#endif
