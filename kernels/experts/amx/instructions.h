// AMX's tile registers. Each holds 16 rows of 64 bytes. GCC 12's intrinsics do not tell the
// compiler that they touch memory, so these are written as assembly.
#pragma once

// GCC 12 warns of the undefined vectors that its own intrinsics start from.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop

#include <cstdint>

// The vector instructions that every CPU with AMX has.
#define MOED_AMX_TARGET \
  __attribute__((target("avx512f,avx512bw,avx512vl,avx512vbmi,avx512vbmi2,avx512bf16")))
#define MOED_AMX_INLINE MOED_AMX_TARGET __attribute__((always_inline)) inline

namespace moed::internal::amx {

constexpr int kTileRows = 16;
constexpr int kTileRowBytes = 64;
constexpr int kTileBytes = kTileRows * kTileRowBytes;
constexpr int kStepInputs = 32;  // the BF16 values in a tile's row

// The calling thread has eight tiles while this lives. Those in the mask `narrow` have rows of only
// `narrow_bytes`.
class Tiles {
 public:
  explicit Tiles(unsigned narrow = 0, int narrow_bytes = 0) {
    struct alignas(64) {
      uint8_t palette[16] = {1};
      uint16_t row_bytes[16] = {};
      uint8_t rows[16] = {};
    } config;
    for (int tile = 0; tile < 8; ++tile) {
      config.row_bytes[tile] = (narrow >> tile & 1) != 0 ? narrow_bytes : kTileRowBytes;
      config.rows[tile] = kTileRows;
    }
    asm volatile("ldtilecfg %0" ::"m"(config));
  }
  ~Tiles() { asm volatile("tilerelease"); }
};

template <int kTile>
inline void ZeroTile() {
  asm volatile("tilezero %%tmm%c0" ::"i"(kTile));
}

template <int kTile>
inline void LoadTile(const void* from, int64_t pitch) {
  asm volatile("tileloadd (%0,%1,1), %%tmm%c2" ::"r"(from), "r"(pitch), "i"(kTile) : "memory");
}

template <int kTile>
inline void StoreTile(void* to) {
  asm volatile("tilestored %%tmm%c2, (%0,%1,1)" ::"r"(to), "r"(int64_t{kTileRowBytes}), "i"(kTile)
               : "memory");
}

// Adds 16 by 32 weights times 32 by 16 inputs to 16 by 16 sums. A row of the inputs' tile holds two
// neighbouring values of each of its 16 columns.
template <int kSums, int kWeights, int kInputs>
inline void MultiplyTiles() {
  asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(kSums), "i"(kWeights), "i"(kInputs));
}

// Transposes 16 by 16 words. Each round swaps one bit of the row's number with that of the
// column's.
MOED_AMX_INLINE void Transpose(__m512i (&rows)[kTileRows]) {
  const __m512i columns = _mm512_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15);
#pragma GCC unroll 4
  for (int round = 0; round < 4; ++round) {
    const int bit = 1 << round;
    const __m512i flip = _mm512_set1_epi32(bit);
    const __mmask16 set = _mm512_test_epi32_mask(columns, flip);
    const __m512i first = _mm512_mask_add_epi32(columns, set, columns, _mm512_set1_epi32(16 - bit));
    const __m512i second = _mm512_add_epi32(first, flip);
#pragma GCC unroll 16
    for (int row = 0; row < kTileRows; ++row) {
      if ((row & bit) != 0) continue;
      const __m512i low = rows[row];
      rows[row] = _mm512_permutex2var_epi32(low, first, rows[row + bit]);
      rows[row + bit] = _mm512_permutex2var_epi32(low, second, rows[row + bit]);
    }
  }
}

// The mask of the first `count` lanes, for any `count`.
inline uint64_t FirstLanes(int count) {
  return count >= 64 ? ~uint64_t{0} : count <= 0 ? 0 : (uint64_t{1} << count) - 1;
}

MOED_AMX_INLINE __m512i RoundToBf16(__m512 first, __m512 second) {
  return reinterpret_cast<__m512i>(_mm512_cvtne2ps_pbh(second, first));
}

}  // namespace moed::internal::amx
