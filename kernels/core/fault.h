// Errors that only the device can see. A kernel skips the bad item and records it in a status word.
#pragma once

#include <cstdint>

#include "moed/kernels/core/host_device.h"

namespace moed {

// Zero means no fault. Of several, the word keeps the lowest code and then the lowest index.
using StatusWord = uint64_t;

// Causes come before their effects. Each comment says what the index is.
enum class Fault : uint8_t {
  kNone,
  kBadSize,       // position in `sizes` of a value outside [0, T]
  kSizesSum,      // the sum, which is not T
  kBadOrder,      // position in `order` of a value out of range, or seen earlier
  kBadReplica,    // flat position in `replicas` of a used value past the last expert
  kBadExpertMap,  // position in `expert_map` of a used value outside [-1, L)
  kTooFewRows,    // the rows that were needed
  kBadRow,        // flat position in `slot_rows` of a value outside [-1, R)
  kPlanMismatch,  // a row on which `slot_rows` and `row_tokens` disagree, or that two slots name
  kBadScale,      // position in `scales` of a used value that is not positive and finite
  kBadCount,      // position in `counts` of a value that is negative, or more than its run's rows
  kBadTotal,      // flat position in `total_counts` of a value that is negative or not finite
};

constexpr int kFaultIndexBits = 56;

MOED_HOST_DEVICE constexpr StatusWord EncodeFault(Fault fault, int64_t index) {
  return ~(static_cast<uint64_t>(fault) << kFaultIndexBits | static_cast<uint64_t>(index));
}
constexpr Fault FaultOf(StatusWord word) {
  return word == 0 ? Fault::kNone : static_cast<Fault>(~word >> kFaultIndexBits);
}
constexpr int64_t FaultIndexOf(StatusWord word) {
  return static_cast<int64_t>(~word & ((uint64_t{1} << kFaultIndexBits) - 1));
}

namespace internal {

// Safe from any number of threads. `word` may be null.
MOED_HOST_DEVICE void Report(StatusWord* word, Fault fault, int64_t index) {
  if (word == nullptr) return;
  const StatusWord encoded = EncodeFault(fault, index);
#ifdef __CUDA_ARCH__
  atomicMax(reinterpret_cast<unsigned long long*>(word), encoded);
#else
  StatusWord seen = __atomic_load_n(word, __ATOMIC_RELAXED);
  while (seen < encoded && !__atomic_compare_exchange_n(word, &seen, encoded, true,
                                                        __ATOMIC_RELAXED, __ATOMIC_RELAXED)) {
  }
#endif
}

}  // namespace internal
}  // namespace moed
