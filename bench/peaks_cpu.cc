#include "moed/bench/peaks_cpu.h"

#include <benchmark/benchmark.h>

#include "moed/kernels/core/cpu/targets.h"
#include "moed/kernels/experts/amx/products.h"
#ifdef __x86_64__
#include "moed/kernels/experts/amx/instructions.h"
#endif

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "moed/bench/peaks_cpu.cc"
#include "hwy/foreach_target.h"
#include "hwy/highway.h"

HWY_BEFORE_NAMESPACE();
namespace moed::bench::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

// Several streams at once, each prefetched, keep the most reads in flight.
void ReadStreams(const std::byte* from, size_t bytes) {
  constexpr size_t kStreams = 4;
  constexpr size_t kAhead = 4096;
  const size_t length = bytes / kStreams;
  const hn::ScalableTag<uint32_t> words;
  auto seen = hn::Zero(words);
  for (size_t at = 0; at < length; at += 64) {
    for (size_t stream = 0; stream < kStreams; ++stream) {
      const std::byte* line = from + stream * length + at;
      if (at + kAhead < length) __builtin_prefetch(line + kAhead, 0, 2);
      seen = hn::Or(seen, hn::LoadU(words, reinterpret_cast<const uint32_t*>(line)));
    }
  }
  benchmark::DoNotOptimize(hn::GetLane(hn::SumOfLanes(words, seen)));
}

double MultiplyRegisters() {
  constexpr int kChains = 12;
  constexpr int kRounds = 1 << 20;
  const hn::ScalableTag<float> floats;
  hn::Vec<decltype(floats)> sums[kChains];
  for (int i = 0; i < kChains; ++i) sums[i] = hn::Set(floats, static_cast<float>(i) + 3);
  for (int round = 0; round < kRounds; ++round) {
#pragma GCC unroll 12
    for (auto& sum : sums) sum = hn::MulAdd(sum, hn::Set(floats, 0.5F), hn::Set(floats, 1));
  }
#pragma GCC unroll 12
  for (const auto& sum : sums) benchmark::DoNotOptimize(hn::GetLane(sum));
  return 2.0 * kChains * kRounds * hn::MaxLanes(floats);
}

}  // namespace moed::bench::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace moed::bench {

HWY_EXPORT(ReadStreams);
HWY_EXPORT(MultiplyRegisters);

void ReadOnCpu(const std::byte* from, size_t bytes) {
  HWY_DYNAMIC_DISPATCH(ReadStreams)(from, bytes);
}

double MultiplyOnCpu() {
#ifdef __x86_64__
  namespace amx = internal::amx;
  if (amx::Usable()) {
    constexpr int kRounds = 1 << 16;
    const amx::Tiles tiles;
    for (int round = 0; round < kRounds; ++round) {
      amx::MultiplyTiles<0, 4, 6>();
      amx::MultiplyTiles<1, 5, 6>();
      amx::MultiplyTiles<2, 4, 7>();
      amx::MultiplyTiles<3, 5, 7>();
    }
    return 2.0 * 4 * kRounds * amx::kTileRows * amx::kTileRows * amx::kStepInputs;
  }
#endif
  return HWY_DYNAMIC_DISPATCH(MultiplyRegisters)();
}

}  // namespace moed::bench
#endif
