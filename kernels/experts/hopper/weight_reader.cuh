#pragma once

#include "moed/kernels/experts/hopper/pipeline.cuh"
#include "moed/kernels/experts/tile_loads.cuh"

namespace moed::internal::hopper {

// MXFP4's decoding is bound by its instructions, so each byte is looked up in shared memory. Each
// lane has its own copy of the table, in its own bank. It lies before the Ring.
template <class Shape>
class PairTable {
 public:
  __device__ __forceinline__ explicit PairTable(const Ring& ring)
      : own_(SharedAddress(&ring) - Shape::kTableBytes + 4 * Lane()) {}

  // For all multiplying threads together.
  __device__ __forceinline__ void Fill() const {
    if constexpr (Shape::kTableBytes > 0) {
      for (int byte = (threadIdx.x - kLoaders) / kWarpSize; byte < 256; byte += kMultiplierWarps) {
        asm volatile("st.shared.b32 [%0], %1;" ::"r"(own_ + kEntryBytes * byte),
                     "r"(Mxfp4Weights::Unscaled(byte))
                     : "memory");
      }
      asm volatile("bar.sync 2, %0;" ::"n"(kMultiplierWarps * kWarpSize) : "memory");
    }
  }

  // What Mxfp4Weights::Unscaled makes of this lane's byte of `word`.
  __device__ __forceinline__ uint32_t Find(uint32_t word) const {
    uint32_t pair = 0;
    asm("ld.shared.b32 %0, [%1];"
        : "=r"(pair)
        : "r"(__dp4a(word, kEntryBytes << 8 * QuadLane(), own_)));
    return pair;
  }

 private:
  static constexpr uint32_t kEntryBytes = 4 * kWarpSize;

  uint32_t own_;
};

// This thread's part of one row of its pair, in any stage.
template <class Shape>
class WeightReader {
 public:
  using Format = typename Shape::Format;

  __device__ __forceinline__ WeightReader(const ProjectStage& stage, const PairTile& tile,
                                          int half) {
    row_ = OwnPair() / 8 * 16 + half * 8 + OwnPair() % 8;
    if constexpr (Shape::kTransposed) {
      row_ = stage.matrices.halves == 2 ? half * kSlabPairs + OwnPair() : 2 * OwnPair() + half;
    } else if constexpr (Format::kBits == 4) {
      const int pair = min(tile.first_pair + OwnPair(), stage.matrices.outputs / 2 - 1);
      const auto* scales =
          Format::Scales(stage.matrices, tile.expert, OutputOfPair(stage, pair, half));
      scale_shift_ = reinterpret_cast<uintptr_t>(scales) % 4 * 8;
    }
  }

  __device__ __forceinline__ void LoadScales(const uint8_t* staged, bool first) {
    if constexpr (Shape::kFp8Inputs) {
      scales_ = *reinterpret_cast<const uint32_t*>(staged + 8 * row_);
    } else if constexpr (Format::kBits == 8) {
      scales_ = Format::ScalePair(*reinterpret_cast<const uint32_t*>(staged + 8 * row_));
    } else if constexpr (Format::kBits == 4) {
      const uint2 words = *reinterpret_cast<const uint2*>(staged + 8 * row_);
      scales_ = __funnelshift_r(first ? words.x : last_word_, words.y, scale_shift_);
      last_word_ = words.y;
    }
  }

  __device__ __forceinline__ float Fp8Scale() const { return __uint_as_float(scales_); }

  __device__ __forceinline__ Pairs Decode(const uint8_t* weights, int step,
                                          const PairTable<Shape>& table) const {
    Pairs pairs;
    if constexpr (Shape::kTransposed) {
      const uint8_t* box = weights + row_ / kSlabPairs * (Shape::kWeightBytes / 2);
      const auto value = [&](int eight, int odd) -> uint32_t {
        return *reinterpret_cast<const uint16_t*>(
            box + eight * 8 * 128 + Swizzled<128>(2 * QuadLane() + odd, row_ % kSlabPairs * 2));
      };
#pragma unroll
      for (int i = 0; i < 4; ++i)
        pairs.words[i] = __byte_perm(value(4 * step + i, 0), value(4 * step + i, 1), 0x5410);
    } else {
      const auto row = [&](uint32_t byte) {
        return weights + Swizzled<Shape::kRowBytes>(row_, byte);
      };
      if constexpr (Format::kBits == 4) {
        const uint32_t scale = Format::ScalePair(__byte_perm(scales_, 0, 0x4440 + step));
        pairs = BitCast<Pairs>(*reinterpret_cast<const uint4*>(row(step * kChunkBytes)));
#pragma unroll
        for (uint32_t& word : pairs.words) word = MultiplyPairs(table.Find(word), scale);
      } else {
        Format::Decode(row, step, scales_, &pairs);
      }
    }
    return pairs;
  }

 private:
  uint32_t row_;
  uint32_t scale_shift_ = 0;
  uint32_t scales_ = 0;
  uint32_t last_word_ = 0;
};

}  // namespace moed::internal::hopper
