#include <sys/mman.h>

#include <atomic>
#include <chrono>
#include <cstring>
#include <new>

#include "absl/strings/str_cat.h"
#include "moed/bench/median.h"
#include "moed/bench/peaks_cpu.h"
#include "moed/bench/rig.h"
#include "moed/kernels/core/thread_pool.h"

namespace moed::bench {
namespace {

class CpuRig final : public Rig {
 public:
  explicit CpuRig(int threads) : pool_(threads) {}

  std::string Name() const override { return absl::StrCat("cpu, ", pool_.threads(), " threads"); }
  Context context() override { return {.threads = &pool_}; }

  Memory Allocate(size_t bytes) override {
    constexpr std::align_val_t kPage{4096};
    return {static_cast<std::byte*>(operator new(bytes, kPage)),
            [](std::byte* memory) { operator delete(memory, kPage); }};
  }

  Memory AllocateWeights(size_t bytes) override {
    Memory memory = Allocate(bytes);
    madvise(memory.get(), bytes, MADV_HUGEPAGE);
    return memory;
  }

  void Transfer(void* to, const void* from, size_t bytes) override { memcpy(to, from, bytes); }

  void LaunchCopy(void* to, const void* from, size_t bytes) override {
    constexpr size_t kLeastShare = 128 << 10;
    const size_t share = std::max(RoundUp(CeilDiv(bytes, pool_.threads()), 64), kLeastShare);
    pool_.Run(CeilDiv(bytes, share), [&](int64_t task) {
      const size_t at = task * share;
      memcpy(static_cast<std::byte*>(to) + at, static_cast<const std::byte*>(from) + at,
             std::min(share, bytes - at));
    });
  }

  void LaunchRead(const std::byte* from, size_t bytes) override {
    constexpr size_t kShare = 1 << 20;
    pool_.Run(bytes / kShare, [&](int64_t task) { ReadOnCpu(from + task * kShare, kShare); });
  }

  double LaunchArithmetic() override {
    std::atomic<double> operations = 0;
    pool_.Run(int64_t{8} * pool_.threads(), [&](int64_t) { operations += MultiplyOnCpu(); });
    return operations;
  }

  double SecondsPerLaunch(int launches, const std::function<void(int)>& launch) override {
    return MedianOf(5, [&] {
      const auto start = std::chrono::steady_clock::now();
      for (int i = 0; i < launches; ++i) launch(i);
      return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count() /
             launches;
    });
  }

 private:
  ThreadPool pool_;
};

}  // namespace

std::unique_ptr<Rig> MakeCpuRig(int threads) { return std::make_unique<CpuRig>(threads); }

}  // namespace moed::bench
