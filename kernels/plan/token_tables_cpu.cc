#include <algorithm>
#include <vector>

#include "moed/kernels/core/cpu/parallel.h"
#include "moed/kernels/core/cpu/tally.h"
#include "moed/kernels/plan/plan_stages.h"

namespace moed::internal {
namespace {

constexpr int64_t kSlotCost = 64;

void WriteExpertRows(const TokenTablesStage& stage, int token) {
  const SlotFilter& filter = stage.filter;
  int32_t* line = stage.expert_rows + int64_t{token} * filter.local_experts;
  std::fill_n(line, filter.local_experts, -1);
  // Backwards, so that the first of an expert's rows is the one that stays.
  const int first = token * filter.choices.slots_per_token;
  for (int slot = first + filter.choices.slots_per_token - 1; slot >= first; --slot) {
    const int row = stage.slot_rows[slot];
    const int expert = row < 0 ? -1 : filter.choices.Expert(slot, filter.experts);
    const int local = expert < 0 ? -1 : filter.ToLocal(expert);
    if (local >= 0) line[local] = row;
  }
}

void WriteRanks(const TokenTablesStage& stage, int begin, int end) {
  const Choices& choices = stage.filter.choices;
  Tally<int32_t> counts(stage.rank_counts, stage.ranks);
  std::vector<uint8_t> reached(stage.ranks);
  for (int token = begin; token < end; ++token) {
    std::fill(reached.begin(), reached.end(), 0);
    for (int k = 0; k < choices.slots_per_token; ++k) {
      const int expert = choices.Expert(token * choices.slots_per_token + k, stage.filter.experts);
      if (expert < 0) continue;
      const int rank = stage.RankOf(expert);
      if (reached[rank] == 0) counts.Add(rank);
      reached[rank] = 1;
    }
    if (stage.token_ranks == nullptr) continue;
    std::copy(reached.begin(), reached.end(), stage.token_ranks + int64_t{token} * stage.ranks);
  }
}

}  // namespace

void RunOnCpu(const TokenTablesStage& stage, ThreadPool* threads) {
  if (stage.rank_counts != nullptr) std::fill_n(stage.rank_counts, stage.ranks, 0);
  const int64_t cost = stage.filter.choices.slots_per_token * kSlotCost +
                       stage.filter.local_experts * int64_t{sizeof(int32_t)};
  ParallelFor(threads, stage.tokens, cost, [&](int begin, int end) {
    if (stage.rank_counts != nullptr || stage.token_ranks != nullptr) WriteRanks(stage, begin, end);
    if (stage.expert_rows == nullptr) return;
    for (int token = begin; token < end; ++token) WriteExpertRows(stage, token);
  });
}

}  // namespace moed::internal
