// The chain rule, from weights back through the norm, the score and the soft cap.
#include <cmath>
#include <vector>

#include "moed/tests/reference/gate.h"
#include "moed/tests/reference/losses.h"
#include "moed/tests/reference/reference.h"

namespace moed::reference {
namespace {

// A gradient, and the sum of its terms' magnitudes, which bounds what F32 loses to cancellation.
struct Sum {
  double value = 0;
  double magnitudes = 0;

  void Add(const Sum& term, double factor) {
    value += term.value * factor;
    magnitudes += term.magnitudes * std::abs(factor);
  }
};

std::vector<int> IdsOf(const RouterOptions& router, const Tensor& ids, int experts, int64_t token) {
  std::vector<int> read;
  for (int slot = 0; slot < ids.shape[1]; ++slot) {
    const int64_t id = IndexAt(ids, token * ids.shape[1] + slot);
    const int limit = slot < router.top_k ? experts : experts + router.shared_experts;
    read.push_back(id >= 0 && id < limit ? static_cast<int>(id) : -1);
  }
  return read;
}

std::vector<Sum> ThroughNorm(const RouterOptions& router, const Gate& gate,
                             const std::vector<int>& ids, const std::vector<Sum>& upstream) {
  if (!router.renormalize) return upstream;
  const std::vector<Estimate> scores = gate.SlotScores(ids);
  const double norm = gate.Norm(scores);
  const double divisor = norm + router.norm_epsilon;
  std::vector<Sum> by_score(ids.size());
  if (norm == 0) return by_score;
  Sum by_norm;
  for (size_t k = 0; k < ids.size(); ++k) {
    by_norm.Add(upstream[k], -scores[k].value / (divisor * divisor));
  }
  for (size_t k = 0; k < ids.size(); ++k) {
    by_score[k].Add(upstream[k], 1 / divisor);
    by_score[k].Add(by_norm, std::pow(scores[k].value / norm, router.norm_order - 1));
  }
  return by_score;
}

void ThroughScore(Score kind, const Gate& gate, const std::vector<int>& ids, int slot,
                  const Sum& upstream, std::vector<Sum>& by_logit) {
  Sum& own = by_logit[ids[slot]];
  if (kind == Score::kSoftmax || kind == Score::kSparseMixer) {
    const std::vector<Estimate> shares = gate.Shares(ids, slot);
    const double score = shares[ids[slot]].value;
    const bool borderline = kind == Score::kSparseMixer && shares[ids[slot]].doubt > 0;
    own.Add(upstream, score);
    for (size_t e = 0; e < shares.size(); ++e) {
      by_logit[e].Add(upstream, -score * shares[e].value);
      if (borderline) by_logit[e].magnitudes = INFINITY;  // F32 may pick other rivals
    }
    return;
  }
  const double score = gate.Score(ids[slot]).value;
  if (kind == Score::kSigmoid) {
    own.Add(upstream, score);
    own.Add(upstream, -score * score);
  } else if (score > 0) {
    own.Add(upstream, 1 / (1 + std::exp(-gate.logit(ids[slot]))) / (2 * score));
  }
}

}  // namespace

Answer Compute(const RouteGradient::Options& options, const RouteGradient::Inputs& inputs) {
  const RouterOptions& router = options.router;
  const int64_t columns = inputs.logits.shape[1];
  const int slots = static_cast<int>(inputs.ids.shape[1]);
  Answer answer;
  HostTensor& gradient = answer.Add("grad_logits", DType::kF32, inputs.logits.shape);
  answer.slack["grad_logits"].resize(gradient.size());
  for (int64_t token = 0; inputs.grad_weights && token < inputs.logits.shape[0]; ++token) {
    const Gate gate(router, inputs.logits, inputs.expert_scales, token);
    const std::vector<int> ids = IdsOf(router, inputs.ids, gate.experts(), token);
    std::vector<Sum> by_weight(slots);
    for (int k = 0; k < slots; ++k) {
      if (!gate.IsScored(ids, k)) continue;
      const double given = ValueAt(inputs.grad_weights, token * slots + k);
      by_weight[k].Add({given, std::abs(given)}, gate.Factor(ids[k]));
    }
    const std::vector<Sum> by_score = ThroughNorm(router, gate, ids, by_weight);
    std::vector<Sum> by_logit(columns);
    for (int k = 0; k < slots; ++k) {
      if (gate.IsScored(ids, k)) ThroughScore(router.score, gate, ids, k, by_score[k], by_logit);
    }
    for (int column = 0; column < columns; ++column) {
      const int64_t at = token * columns + column;
      answer.Allow("grad_logits", at, kSameValue);
      if (!std::isfinite(ValueAt(inputs.logits, at))) continue;
      const double tanh = router.soft_cap > 0 ? gate.logit(column) / router.soft_cap : 0;
      gradient.Set(at, by_logit[column].value * (1 - tanh * tanh));
      answer.Allow("grad_logits", at, 5e-5 * by_logit[column].magnitudes + 1e-12);
    }
  }
  if (inputs.grad_balance_loss || inputs.grad_z_loss) AddLossGradient(options, inputs, answer);
  return answer;
}

}  // namespace moed::reference
