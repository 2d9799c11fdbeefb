// A block is two slabs of weights. It meets the group's tokens 32 at a time, with four tiles of
// sums in registers, while the next block is prefetched.
#include "moed/kernels/experts/amx/products.h"

#ifdef __x86_64__

#include <asm/prctl.h>
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "moed/kernels/core/cpu/scratch.h"
#include "moed/kernels/experts/amx/weight_formats.h"

namespace moed::internal::amx {
namespace {

constexpr int kTileColumns = 16;

MOED_AMX_INLINE __m512 LoadFloats(const Operand& source, int64_t at, int count) {
  const __mmask16 present = FirstLanes(count);
  if (source.dtype == DType::kF32) {
    return _mm512_maskz_loadu_ps(present, static_cast<const float*>(source.values) + at);
  }
  return _mm512_maskz_cvtph_ps(
      present, _mm256_maskz_loadu_epi16(present, static_cast<const uint16_t*>(source.values) + at));
}

// What rounding to BF16 takes from each value.
MOED_AMX_INLINE __m512 Remainder(__m512 values) {
  const auto rounded = reinterpret_cast<__m256i>(_mm512_cvtneps_pbh(values));
  return values - _mm512_castsi512_ps(_mm512_slli_epi32(_mm512_cvtepu16_epi32(rounded), 16));
}

// A group's tokens as tiles. A BF16 token is one column, and any other is two that add up to it.
class TokenTiles {
 public:
  TokenTiles(const Operand& source, int rows)
      : planes_(source.dtype == DType::kBF16 ? 1 : Operand::kPlanes),
        columns_(rows * planes_),
        steps_(CeilDiv(source.width, kStepInputs)),
        bytes_(int64_t{columns_} * steps_ * kTileRowBytes) {}

  int planes() const { return planes_; }
  int columns() const { return columns_; }
  int steps() const { return steps_; }

  // The tiles of the 16 columns from `first` on follow each other. With fewer columns their rows
  // overlap, and the unused sums take whatever that puts in their columns.
  std::byte* Start(int first) const { return &bytes_[int64_t{first} * steps_ * kTileRowBytes]; }
  int64_t Pitch(int first) const { return int64_t{4} * std::min(columns_ - first, kTileColumns); }

  template <class Format>
  MOED_AMX_TARGET void Fill(const ProjectStage& stage, const RowGroup& group) const {
    for (int first = 0; first < columns_; first += kTileColumns) {
      const int count = std::min(columns_ - first, kTileColumns);
      int64_t starts[kTileColumns];
      for (int i = 0; i < count; ++i) {
        starts[i] =
            int64_t{stage.SourceRow(group.first_row + (first + i) / planes_)} * stage.source.width;
      }
      std::byte* to = Start(first);
      const int64_t pitch = Pitch(first);
      __m512i values[kTileColumns] = {};
      for (int input = 0; input < stage.source.width; input += kStepInputs) {
        for (int i = 0; i < count; ++i) {
          values[i] = Format::Reorder(Load(stage.source, starts[i], input, i % 2));
        }
        if (count == 1) {
          _mm512_store_si512(to, values[0]);
        } else {
          Transpose(values);
          for (int row = 0; row < kTileRows; ++row)
            _mm512_storeu_si512(to + row * pitch, values[row]);
        }
        to += kTileRows * pitch;
      }
    }
  }

 private:
  static MOED_AMX_INLINE __m512i Load(const Operand& source, int64_t start, int input, int plane) {
    const int left = source.width - input;
    if (source.dtype == DType::kBF16) {
      return _mm512_maskz_loadu_epi16(FirstLanes(left),
                                      static_cast<const uint16_t*>(source.values) + start + input);
    }
    const __m512 first = LoadFloats(source, start + input, left);
    const __m512 second = LoadFloats(source, start + input + 16, left - 16);
    return plane == 0 ? RoundToBf16(first, second)
                      : RoundToBf16(Remainder(first), Remainder(second));
  }

  int planes_;
  int columns_;
  int steps_;
  Scratch<std::byte> bytes_;
};

using Block = std::array<Slab, 2>;

// The block for the columns from `column` on. A slab past `end` has no rows.
Block BlockAt(const ProjectStage& stage, int bits, int expert, int column, int end) {
  const Matrices& matrices = stage.matrices;
  const int64_t row_bytes = int64_t{matrices.inputs} * bits / 8;
  const auto slab = [&](int index) {
    const int half = index % matrices.halves;
    const int last = stage.OutputOf(end, half);
    const int first = std::min(stage.OutputOf(column, half) + (index - half) * kTileRows, last);
    return Slab{matrices,
                expert,
                first,
                std::min(last - first, kTileRows),
                row_bytes,
                static_cast<const std::byte*>(matrices.values) +
                    (int64_t{expert} * matrices.outputs + first) * row_bytes};
  };
  return {slab(0), slab(1)};
}

// Brings a block into the caches in equal parts. Four streams keep the most reads in flight.
class Prefetcher {
 public:
  Prefetcher(const Block& block, int parts)
      : block_(block),
        stream_bytes_(block[0].outputs * block[0].row_bytes / 2),
        part_bytes_(RoundUp(CeilDiv<int64_t>(stream_bytes_, parts), kCacheLine)) {}

  void Advance() {
    const std::byte* first = block_[0].values;
    const std::byte* second = block_[1].values;
    for (const int64_t end = std::min(at_ + part_bytes_, stream_bytes_); at_ < end;
         at_ += kCacheLine) {
      for (const std::byte* stream :
           {first, first + stream_bytes_, second, second + stream_bytes_}) {
        __builtin_prefetch(stream + at_);
      }
    }
  }

  // MXFP4's scales are too few for the hardware's prefetcher to pick up in time.
  void FetchScales() const {
    for (const Slab& slab : block_) {
      const int64_t row = slab.matrices.inputs / kMxfp4Block;
      const auto* scales = static_cast<const std::byte*>(slab.matrices.scales) +
                           (int64_t{slab.expert} * slab.matrices.outputs + slab.first_output) * row;
      for (int64_t at = 0; at < slab.outputs * row; at += kCacheLine) {
        __builtin_prefetch(scales + at, 0, 2);
      }
    }
  }

 private:
  const Block& block_;
  int64_t stream_bytes_;
  int64_t part_bytes_;
  int64_t at_ = 0;
};

template <class Format>
class Multiplier {
 public:
  explicit Multiplier(const TokenTiles& tokens)
      : tokens_(tokens),
        passes_(CeilDiv(tokens.columns(), int64_t{2} * kTileColumns)),
        chunks_(CeilDiv(tokens.steps(), kChunkSteps)),
        decoded_(int64_t{passes_ == 1 ? 2 : chunks_} * kChunkSteps * kStepBytes) {}

  static Prefetcher StartPrefetch(const Block& block, int parts) {
    const Prefetcher prefetcher(block, parts);
    if constexpr (Format::kBits == 4) prefetcher.FetchScales();
    return prefetcher;
  }

  // Writes each token's sums of slab i from sums[i] on.
  MOED_AMX_TARGET void Multiply(const Block& block, const Block& next,
                                const std::array<float*, 2>& sums) const {
    Prefetcher prefetcher = StartPrefetch(next, passes_ * tokens_.steps());
    for (int first = 0; first < tokens_.columns(); first += 2 * kTileColumns) {
      if (first + kTileColumns < tokens_.columns()) {
        Pass<2>(block, first, prefetcher);
        Write<2>(first + kTileColumns, sums[0]);
        Write<3>(first + kTileColumns, sums[1]);
      } else {
        Pass<1>(block, first, prefetcher);
      }
      Write<0>(first, sums[0]);
      Write<1>(first, sums[1]);
    }
  }

 private:
  // Rows that straddle cache lines load at half speed, so several passes are worth a copy.
  bool ServesAsStored(const Block& block) const {
    const auto address = reinterpret_cast<uintptr_t>(block[0].values);
    return Format::kBits == 16 && block[1].outputs == kTileRows &&
           block[0].row_bytes % kTileRowBytes == 0 && (passes_ == 1 || address % kCacheLine == 0);
  }

  // A single pass keeps only two chunks, which stay in the L1 cache.
  std::byte* Chunk(int chunk) const {
    return &decoded_[int64_t{passes_ == 1 ? chunk % 2 : chunk} * kChunkSteps * kStepBytes];
  }

  // Decodes one of a chunk's four quarters, which are eight rows each.
  MOED_AMX_INLINE void Decode(const Block& block, int chunk, int quarter) const {
    const Slab rows = block[quarter / 2].Half(quarter % 2);
    if (rows.outputs <= 0) return;
    Format::Decode(rows, chunk * kChunkInputs, Chunk(chunk) + int64_t{quarter} * kTileBytes / 2);
  }

  // The first pass decodes a chunk ahead, since a tile cannot load what has only just been stored.
  // It does a quarter beside each step, so that the vector and the matrix units work at once.
  template <int kTokenTiles>
  MOED_AMX_TARGET void Pass(const Block& block, int first, Prefetcher& prefetcher) const {
    const bool stored = ServesAsStored(block);
    const bool decodes = !stored && first == 0;
    const int64_t weight_pitch = stored ? block[0].row_bytes : kTileRowBytes;
    const int64_t slab_bytes = stored ? block[1].values - block[0].values : kTileBytes;
    const int64_t step_bytes = stored ? kTileRowBytes : kStepBytes;
    const int second = first + (kTokenTiles - 1) * kTileColumns;
    const std::byte* inputs[] = {tokens_.Start(first), tokens_.Start(second)};
    const int64_t pitches[] = {tokens_.Pitch(first), tokens_.Pitch(second)};
    ZeroTile<0>();
    ZeroTile<1>();
    if constexpr (kTokenTiles == 2) {
      ZeroTile<2>();
      ZeroTile<3>();
    }
    for (int quarter = 0; decodes && quarter < 4; ++quarter) Decode(block, 0, quarter);
    const std::byte* weights = block[0].values;
    for (int step = 0; step < tokens_.steps(); ++step, weights += step_bytes) {
      const int chunk = step / kChunkSteps;
      if (!stored && step % kChunkSteps == 0) weights = Chunk(chunk);
      // Tiles are not renamed, so a load into one waits for the product that reads it.
      if (kTokenTiles == 1 && step % 2 == 1) {
        Step<2, 3, 7>(weights, slab_bytes, weight_pitch, inputs[0], pitches[0]);
      } else {
        Step<4, 5, 6>(weights, slab_bytes, weight_pitch, inputs[0], pitches[0]);
      }
      if constexpr (kTokenTiles == 2) {
        LoadTile<7>(inputs[1], pitches[1]);
        MultiplyTiles<2, 4, 7>();
        MultiplyTiles<3, 5, 7>();
      }
      for (int i = 0; i < 2; ++i) inputs[i] += kTileRows * pitches[i];
      prefetcher.Advance();
      if (decodes && chunk + 1 < chunks_) Decode(block, chunk + 1, step % kChunkSteps);
    }
  }

  template <int kFirstSlab, int kSecondSlab, int kInputs>
  static MOED_AMX_INLINE void Step(const std::byte* weights, int64_t slab_bytes,
                                   int64_t weight_pitch, const std::byte* inputs,
                                   int64_t input_pitch) {
    LoadTile<kFirstSlab>(weights, weight_pitch);
    LoadTile<kInputs>(inputs, input_pitch);
    MultiplyTiles<0, kFirstSlab, kInputs>();
    LoadTile<kSecondSlab>(weights + slab_bytes, weight_pitch);
    MultiplyTiles<1, kSecondSlab, kInputs>();
  }

  template <int kTile>
  MOED_AMX_TARGET void Write(int first, float* to) const {
    __m512i sums[kTileRows];
    StoreTile<kTile>(sums);
    Transpose(sums);
    const int planes = tokens_.planes();
    to += first / planes * ColumnSums::kPitch;
    for (int i = 0, end = std::min(tokens_.columns() - first, kTileColumns); i < end; i += planes) {
      const __m512 sum = _mm512_castsi512_ps(sums[i]);
      _mm512_store_ps(to, planes == 1 ? sum : sum + _mm512_castsi512_ps(sums[i + 1]));
      to += ColumnSums::kPitch;
    }
  }

  const TokenTiles& tokens_;
  int passes_;
  int chunks_;
  Scratch<std::byte> decoded_;
};

template <class Format>
void ProjectAs(const ProjectStage& stage, const RowGroup& group, int begin, int end,
               absl::FunctionRef<void(const ColumnSums&)> store) {
  const auto block_at = [&](int column) {
    return BlockAt(stage, Format::kBits, group.expert, column, end);
  };
  Multiplier<Format>::StartPrefetch(block_at(begin), 1).Advance();
  const TokenTiles tokens(stage.source, group.rows);
  tokens.Fill<Format>(stage, group);
  const Multiplier<Format> multiplier(tokens);
  const Scratch<float> sums(group.rows * ColumnSums::kPitch);
  const int second_slab = stage.matrices.halves == 2 ? ColumnSums::kMostColumns : kTileRows;
  const int step = BlockColumns(stage);
  // Loads of rows that overlap straddle cache lines, which a few tokens can do without.
  constexpr unsigned kSumsAndInputs = 0b1100'0011;
  const Tiles tiles(tokens.columns() < kTileColumns ? kSumsAndInputs : 0, tokens.Pitch(0));
  for (int first = begin; first < end; first += ColumnSums::kMostColumns) {
    const int count = std::min(ColumnSums::kMostColumns, end - first);
    for (int column = first; column < first + count; column += step) {
      float* to = &sums[stage.OutputOf(column, 0) - stage.OutputOf(first, 0)];
      multiplier.Multiply(block_at(column), block_at(column + step), {to, to + second_slab});
    }
    store({sums.data(), first, count});
  }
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
  const DType dtype = stage.matrices.dtype;
  if (dtype == DType::kF8E4M3) return ProjectAs<Fp8Format>(stage, group, begin, end, store);
  if (dtype == DType::kU8) return ProjectAs<Mxfp4Format>(stage, group, begin, end, store);
  ProjectAs<Bf16Format>(stage, group, begin, end, store);
}

}  // namespace moed::internal::amx

#endif
