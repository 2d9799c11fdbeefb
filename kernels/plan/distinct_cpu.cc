#include <utility>
#include <vector>

#include "moed/kernels/core/cpu/parallel.h"
#include "moed/kernels/plan/plan_stages.h"

namespace moed::internal {

void RunOnCpu(const DistinctStage& stage, ThreadPool* threads) {
  constexpr int64_t kSlotCost = 32;
  const int slots = stage.choices.slots_per_token;
  ParallelFor(threads, stage.tokens, slots * kSlotCost, [&](int begin, int end) {
    std::vector<int> last_token(stage.experts, -1);
    for (int token = begin; token < end; ++token) {
      for (int slot = token * slots; slot < (token + 1) * slots; ++slot) {
        const int expert = stage.choices.Expert(slot, stage.experts);
        const bool first = expert >= 0 && std::exchange(last_token[expert], token) != token;
        stage.ids[slot] = first ? expert : -1;
      }
    }
  });
}

}  // namespace moed::internal
