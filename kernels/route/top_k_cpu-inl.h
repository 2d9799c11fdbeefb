// The k largest of some keys, in order and with hardly a branch. The keys are folded into a few
// columns, and the k-th largest column maximum is a floor that little more than k keys reach. Those
// are ranked by counting, for each, the ones that beat it.
#if defined(MOED_TOP_K_CPU_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef MOED_TOP_K_CPU_INL_H_
#undef MOED_TOP_K_CPU_INL_H_
#else
#define MOED_TOP_K_CPU_INL_H_
#endif

#include <array>

#include "moed/kernels/core/cpu/scratch.h"
#include "moed/kernels/core/cpu/vectors-inl.h"
#include "moed/kernels/core/host_device.h"
#include "moed/kernels/core/limits.h"

HWY_BEFORE_NAMESPACE();
namespace moed::internal::HWY_NAMESPACE {

// OrderedKey for each lane.
HWY_INLINE Ints OrderedKeys(Floats values) {
  const Floats lowest = Splat(-INFINITY);
  const Ints bits =
      hn::BitCast(kInts, hn::IfThenElse(hn::Gt(values, lowest), hn::Add(values, Splat(0)), lowest));
  return hn::Xor(bits, hn::And(hn::BroadcastSignBit(bits), hn::Set(kInts, INT32_MAX)));
}

constexpr int32_t kNoKey = INT32_MIN + 1;  // below every OrderedKey, with room to subtract one

// Highway's Iota goes through memory unless its start is a constant.
HWY_INLINE Ints CountFrom(int first) { return hn::Add(hn::Iota(kInts, 0), hn::Set(kInts, first)); }

// Reads a whole vector; lanes from `count` on give kNoKey.
HWY_INLINE Ints LoadKeys(const int32_t* keys, int at, int count) {
  const Ints loaded = hn::LoadU(kInts, keys + at);
  if (HWY_LIKELY(at + kLanes <= count)) return loaded;
  return hn::IfThenElse(hn::Lt(CountFrom(at), hn::Set(kInts, count)), loaded,
                        hn::Set(kInts, kNoKey));
}

// The numbers of the lanes that are set, in order, followed by any values.
template <class Mask>
HWY_INLINE Ints SetLanes(Mask mask) {
  constexpr int kMostLanes = 8;
  if constexpr (kLanes > kMostLanes) {
    return hn::Compress(hn::Iota(kInts, 0), mask);
  } else {
    // Without AVX-512, Highway 1.0's Compress copies its table of 1 KB to the stack at every call.
    static constexpr auto kLanesOfBits = [] {
      std::array<std::array<uint8_t, kMostLanes>, 1 << kMostLanes> table{};
      for (unsigned bits = 0; bits < table.size(); ++bits) {
        for (int lane = 0, found = 0; lane < kMostLanes; ++lane) {
          if ((bits >> lane & 1) != 0) table[bits][found++] = lane;
        }
      }
      return table;
    }();
    std::array<uint8_t, 8> bits{};  // the least that Highway asks for
    hn::StoreMaskBits(kInts, mask, bits.data());
    return hn::PromoteTo(kInts, hn::LoadU(kBytes, kLanesOfBits[bits[0]].data()));
  }
}

class TopK {
 public:
  explicit TopK(int max_count) : candidates_(max_count), best_(max_count) {}

  // Positions by falling key, of which the first k are valid; a tie goes to the lower position.
  // `keys` must lie in a Scratch. The result lasts until the next call.
  const int32_t* Find(const int32_t* keys, int count, int k) const {
    if (count <= kBatch) return RankAll(keys, count);
    const int found = Gather(keys, count, k <= kMaxTopK ? Floor(keys, count, k) : kNoKey + 1);
    return found <= kMaxCounted ? RankCandidates(keys, found) : Sort(keys, found, k);
  }

 private:
  // Lists are padded to a multiple of this, so that the loops over them are predictable.
  static constexpr int kBatch = 16;
  static constexpr int kMaxCounted = 3 * kMaxTopK;  // only ties or a larger k leave more

  // A value that at least k keys reach.
  static int32_t Floor(const int32_t* keys, int count, int k) {
    const int columns = RoundUp(std::min(2 * k, count), kBatch);
    HWY_ALIGN int32_t maxima[2 * kMaxTopK];
    for (int column = 0; column < columns; column += kLanes) {
      Ints largest = LoadKeys(keys, column, count);
      for (int i = column + columns; i < count; i += columns) {
        largest = hn::Max(largest, LoadKeys(keys, i, count));
      }
      hn::Store(largest, kInts, maxima + column);
    }
    Ints floor = hn::Set(kInts, INT32_MAX);
    for (int column = 0; column < columns; column += kLanes) {
      const Ints own = hn::Load(kInts, maxima + column);
      Ints above = hn::Zero(kInts);
      for (int batch = 0; batch < columns; batch += kBatch) {
        above = hn::Add(above, CountAbove<0, kBatch, false>(maxima + batch, own, own));
      }
      floor = hn::Min(floor, hn::IfThenElse(hn::Lt(above, hn::Set(kInts, k)), own, floor));
    }
    return hn::GetLane(hn::MinOfLanes(kInts, floor));
  }

  // How many of keys[kFirst, kEnd) exceed each lane of `own`. With kTies, an equal key counts too
  // if its index is below the lane's `places`. The sum is a tree, which keeps its latency short.
  template <int kFirst, int kEnd, bool kTies>
  static HWY_INLINE Ints CountAbove(const int32_t* keys, Ints own, Ints places) {
    if constexpr (kEnd - kFirst > 1) {
      constexpr int kMiddle = (kFirst + kEnd) / 2;
      return hn::Add(CountAbove<kFirst, kMiddle, kTies>(keys, own, places),
                     CountAbove<kMiddle, kEnd, kTies>(keys, own, places));
    } else {
      const Ints one = hn::Set(kInts, 1);
      if (kTies)
        own = hn::IfThenElse(hn::Gt(places, hn::Set(kInts, kFirst)), hn::Sub(own, one), own);
      return hn::IfThenElseZero(hn::Gt(hn::Set(kInts, keys[kFirst]), own), one);
    }
  }

  // Lists the positions whose keys reach `floor`.
  int Gather(const int32_t* keys, int count, int32_t floor) const {
    const Ints below = hn::Set(kInts, floor - 1);
    int32_t* next = candidates_.data();
    Ints first = hn::Zero(kInts);
    for (int i = 0; i < count; i += kLanes) {
      const auto reached = hn::Gt(LoadKeys(keys, i, count), below);
      hn::StoreU(hn::Add(first, SetLanes(reached)), kInts, next);
      next += hn::CountTrue(kInts, reached);
      first = hn::Add(first, hn::Set(kInts, kLanes));
    }
    return static_cast<int>(next - candidates_.data());
  }

  const int32_t* RankAll(const int32_t* keys, int count) const {
    for (int i = 0; i < kBatch; i += kLanes) {
      hn::Store(CountFrom(i), kInts, candidates_.data() + i);
    }
    return RankByCounting(keys, count);
  }

  const int32_t* RankCandidates(const int32_t* keys, int found) const {
    int32_t* candidates = candidates_.data();
    std::fill_n(candidates + found, kBatch, 0);
    HWY_ALIGN int32_t candidate_keys[kMaxCounted];
    for (int batch = 0; batch < found; batch += kBatch) {
      for (int i = batch; i < batch + kBatch; ++i) candidate_keys[i] = keys[candidates[i]];
    }
    return RankByCounting(candidate_keys, found);
  }

  // Orders the candidates, whose keys these are.
  const int32_t* RankByCounting(const int32_t* keys, int count) const {
    const int padded = RoundUp(count, kBatch);
    HWY_ALIGN int32_t padded_keys[kMaxCounted];
    for (int i = 0; i < padded; i += kLanes) {
      const Ints loaded = hn::LoadU(kInts, keys + i);
      const auto real = hn::Lt(CountFrom(i), hn::Set(kInts, count));
      hn::Store(hn::IfThenElse(real, loaded, hn::Set(kInts, kNoKey)), kInts, padded_keys + i);
    }
    HWY_ALIGN int32_t ranks[kMaxCounted];
    for (int i = 0; i < padded; i += kLanes) {
      const Ints own = hn::Load(kInts, padded_keys + i);
      Ints rank = hn::Zero(kInts);
      for (int batch = 0; batch < padded; batch += kBatch) {
        const Ints places = CountFrom(i - batch);
        rank = hn::Add(rank, CountAbove<0, kBatch, true>(padded_keys + batch, own, places));
      }
      hn::Store(rank, kInts, ranks + i);
    }
    int32_t* best = best_.data();
    const int32_t* candidates = candidates_.data();
    for (int batch = 0; batch < padded; batch += kBatch) {
      for (int i = batch; i < batch + kBatch; ++i) best[ranks[i]] = candidates[i];
    }
    return best;
  }

  const int32_t* Sort(const int32_t* keys, int found, int k) const {
    int32_t* first = candidates_.data();
    std::partial_sort(first, first + k, first + found, [keys](int a, int b) {
      return keys[a] != keys[b] ? keys[a] > keys[b] : a < b;
    });
    return first;
  }

  Scratch<int32_t> candidates_;
  Scratch<int32_t> best_;
};

}  // namespace moed::internal::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
