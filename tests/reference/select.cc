#include <algorithm>
#include <cmath>
#include <set>
#include <string>
#include <vector>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "moed/tests/reference/gate.h"
#include "moed/tests/reference/reference.h"

namespace moed::reference {
namespace {

// F32 holds a capped logit to a few parts in 10^7 of the cap, and exp makes that error relative.
double Tolerance(const RouterOptions& router, double value) {
  return (1e-5 + 5e-7 * router.soft_cap) * std::abs(value) + 1e-30;
}

// An expert or a group.
struct Candidate {
  int index = 0;
  double rank = 0;
  double margin = 0;          // how far F32 may move the rank
  std::vector<double> terms;  // of a group's sum: equal sums of other terms need not tie in F32
};

bool Precedes(const Candidate& a, const Candidate& b) {
  return a.rank != b.rank ? a.rank > b.rank : a.index < b.index;
}

bool SurelyPrecedes(const Candidate& a, const Candidate& b) {
  if (std::isinf(a.rank) || std::isinf(b.rank)) return Precedes(a, b);
  if (a.rank == b.rank && a.terms == b.terms) return Precedes(a, b);
  return a.rank - b.rank > std::max(a.margin, b.margin);
}

std::vector<Candidate> Best(std::vector<Candidate> candidates, int count) {
  const auto end = candidates.begin() + std::min<int64_t>(count, std::ssize(candidates));
  std::partial_sort(candidates.begin(), end, candidates.end(), Precedes);
  candidates.erase(end, candidates.end());
  return candidates;
}

// How one token's experts and groups rank. Without grouping there is one group.
class Ranking {
 public:
  Ranking(const RouterOptions& router, const Gate& gate, const Tensor& bias)
      : router_(router),
        top_groups_(router.groups > 1 ? router.top_groups : 1),
        group_size_(gate.experts() / std::max(router.groups, 1)) {
    for (int e = 0; e < gate.experts(); ++e) experts_.push_back(RankExpert(gate, bias, e));
    for (int g = 0; g < std::max(router.groups, 1); ++g) groups_.push_back(RankGroup(g));
  }

  std::vector<int> Choose() const {
    std::vector<Candidate> eligible;
    for (const Candidate& group : Best(groups_, top_groups_)) {
      const auto first = experts_.begin() + int64_t{group.index} * group_size_;
      eligible.insert(eligible.end(), first, first + group_size_);
    }
    std::vector<int> ids;
    for (const Candidate& expert : Best(eligible, router_.top_k)) ids.push_back(expert.index);
    return ids;
  }

  // Why F32 could not have chosen `ids`; empty if it could.
  std::string Objection(const std::vector<int>& ids) const {
    std::set<int> groups;
    for (const int id : ids) {
      if (id < 0 || id >= std::ssize(experts_)) return "an id is out of range";
      if (std::count(ids.begin(), ids.end(), id) > 1) return "an id repeats";
      groups.insert(id / group_size_);
    }
    AddGroupsThatMustBeChosen(groups);
    if (std::ssize(groups) > top_groups_) {
      return "that takes groups " + absl::StrJoin(groups, " ") + " to be chosen";
    }
    std::vector<bool> taken(experts_.size());
    for (const int id : ids) {
      taken[id] = true;
      for (const Candidate& rival : experts_) {
        if (taken[rival.index] || !SurelyPrecedes(rival, experts_[id])) continue;
        if (!groups.contains(rival.index / group_size_)) continue;
        return absl::StrFormat("expert %d (rank %.9g) precedes %d (rank %.9g)", rival.index,
                               rival.rank, id, experts_[id].rank);
      }
    }
    return "";
  }

 private:
  Candidate RankExpert(const Gate& gate, const Tensor& bias, int e) const {
    const double logit = gate.logit(e);
    if (std::isnan(logit)) return {e, -INFINITY};
    if (!bias && router_.groups <= 1) {
      return {e, logit, router_.soft_cap > 0 ? Tolerance(router_, logit) : 0};
    }
    const Estimate score = gate.Score(e);
    const double rank = std::fmax(score.value + ValueOr(bias, e, 0), -INFINITY);
    return {e, rank, Tolerance(router_, std::max(score.value, std::abs(rank))) + score.doubt};
  }

  Candidate RankGroup(int g) const {
    Candidate group{g};
    if (router_.groups <= 1) return group;
    const auto first = experts_.begin() + int64_t{g} * group_size_;
    for (const Candidate& term : Best({first, first + group_size_}, router_.group_terms)) {
      group.rank += term.rank;
      if (std::isinf(static_cast<float>(group.rank))) group.rank *= INFINITY;
      group.margin += term.margin;
      group.terms.push_back(term.rank);
    }
    group.rank = std::fmax(group.rank, -INFINITY);
    return group;
  }

  // Those ahead of one that was chosen, and those that too few others could overtake.
  void AddGroupsThatMustBeChosen(std::set<int>& chosen) const {
    const std::set<int> used = chosen;
    for (const Candidate& group : groups_) {
      int64_t overtakers = std::ssize(groups_) - 1;
      for (const Candidate& other : groups_) {
        if (!SurelyPrecedes(group, other)) continue;
        --overtakers;
        if (used.contains(other.index)) chosen.insert(group.index);
      }
      if (overtakers < top_groups_) chosen.insert(group.index);
    }
  }

  const RouterOptions& router_;
  int top_groups_;
  int group_size_;
  std::vector<Candidate> experts_;
  std::vector<Candidate> groups_;
};

std::vector<int> ChooseIds(const RouterOptions& router, const Route::Inputs& inputs,
                           const Gate& gate, int64_t token) {
  std::vector<int> ids;
  if (IsPadding(inputs, token)) {
    ids.assign(router.top_k + router.shared_experts, -1);
    return ids;
  }
  if (!inputs.forced_ids) ids = Ranking(router, gate, inputs.bias).Choose();
  for (int k = 0; inputs.forced_ids && k < router.top_k; ++k) {
    const int64_t id = IndexAt(inputs.forced_ids, token * router.top_k + k);
    ids.push_back(id >= 0 && id < gate.experts() ? static_cast<int>(id) : -1);
  }
  for (int s = 0; s < router.shared_experts; ++s) ids.push_back(gate.experts() + s);
  return ids;
}

// Each of these is empty when there is nothing wrong.
std::string IdsObjection(const RouterOptions& router, const Route::Inputs& inputs, const Gate& gate,
                         int64_t token, const std::vector<int>& got) {
  const std::vector<int> want = ChooseIds(router, inputs, gate, token);
  if (got == want) return "";
  const std::string wanted = "want ids " + absl::StrJoin(want, " ");
  const auto shared = got.begin() + router.top_k;
  if (inputs.forced_ids || IsPadding(inputs, token) ||
      !std::equal(shared, got.end(), want.begin() + router.top_k)) {
    return wanted + "; no ranking is involved";
  }
  const std::string objection = Ranking(router, gate, inputs.bias).Objection({got.begin(), shared});
  return objection.empty() ? "" : wanted + "; " + objection;
}

std::string WeightsObjection(const RouterOptions& router, const Gate& gate,
                             const std::vector<int>& ids, const HostTensor& got) {
  const std::vector<Estimate> want = gate.Weights(ids);
  for (int slot = 0; slot < std::ssize(ids); ++slot) {
    const double slack = Tolerance(router, want[slot].value) + want[slot].doubt;
    if (std::abs(got[slot] - want[slot].value) <= slack) continue;
    return absl::StrFormat("slot %d (logit %.9g) weighs %.9g, want %.9g +- %g", slot,
                           gate.IsScored(ids, slot) ? gate.logit(ids[slot]) : 0, got[slot],
                           want[slot].value, slack);
  }
  return "";
}

}  // namespace

Selection Select(const RouterOptions& router, const Route::Inputs& inputs) {
  const Shape shape = {inputs.logits.shape[0], router.top_k + router.shared_experts};
  Selection selection{HostTensor(DType::kI32, shape), HostTensor(DType::kF32, shape)};
  for (int64_t token = 0; token < shape[0]; ++token) {
    const Gate gate(router, inputs.logits, inputs.expert_scales, token);
    const std::vector<int> ids = ChooseIds(router, inputs, gate, token);
    const std::vector<Estimate> weights = gate.Weights(ids);
    for (int slot = 0; slot < shape[1]; ++slot) {
      selection.ids.Set(token * shape[1] + slot, ids[slot]);
      selection.weights.Set(token * shape[1] + slot, weights[slot].value);
    }
  }
  return selection;
}

absl::Status CheckSelection(const RouterOptions& router, const Route::Inputs& inputs,
                            const Selection& got) {
  const Shape shape = {inputs.logits.shape[0], router.top_k + router.shared_experts};
  if (got.ids.shape() != shape || got.weights.shape() != shape) {
    return absl::DataLossError("ids and weights must be " + shape.ToString());
  }
  for (int64_t token = 0; token < shape[0]; ++token) {
    const Gate gate(router, inputs.logits, inputs.expert_scales, token);
    const std::vector<double> values = got.ids.Rows(token, 1).Values();
    const std::vector<int> ids(values.begin(), values.end());
    std::string objection = IdsObjection(router, inputs, gate, token, ids);
    if (objection.empty()) {
      objection = WeightsObjection(router, gate, ids, got.weights.Rows(token, 1));
    }
    if (objection.empty()) continue;
    return absl::DataLossError(
        absl::StrFormat("token %d has ids %s: %s", token, absl::StrJoin(ids, " "), objection));
  }
  return absl::OkStatus();
}

}  // namespace moed::reference
