#pragma once

#include <array>
#include <cstdint>
#include <string_view>

namespace moed {

enum class Score : uint8_t {
  kSoftmax,
  kSigmoid,
  kSqrtSoftplus,
  // Phi-MoE at inference. Experts are ranked by logit. A choice with logit m weighs the softmax of
  // m among itself and the later-ranked experts x for which (m - x) / max(|x|, m) is not above
  // 2 * jitter. Takes no bias, groups or forced ids.
  kSparseMixer,
};
constexpr auto NamesOf(Score /*kind*/) {
  return std::array{"softmax", "sigmoid", "sqrt_softplus", "sparse_mixer"};
}

// A weight is its score, then / (norm + norm_epsilon) with `renormalize`, then
// * expert_scales[id], then * scale.
struct RouterOptions {
  static constexpr std::string_view kName = "Router";

  int top_k = 0;
  Score score = Score::kSoftmax;
  int groups = 0;  // equal consecutive groups of experts; 0 or 1 is no grouping
  int top_groups = 0;
  int group_terms = 2;  // a group ranks by the sum of this many of its best, or of all it has
  bool renormalize = false;
  float scale = 1;

  float norm_order = 1;    // p of the p-norm that `renormalize` divides by; at least 1
  float norm_epsilon = 0;  // added to that norm
  float soft_cap = 0;      // when positive, each logit is first soft_cap * tanh(logit / soft_cap)
  float jitter = 0;        // for kSparseMixer

  // Always-on experts: extra last slots with ids E, E + 1, ... Each weighs `shared_weight`, which
  // is neither normalized nor scaled.
  int shared_experts = 0;
  float shared_weight = 1;
  // Instead, the shared experts have the last columns of `logits`, and are scored, normalized and
  // scaled with the chosen ones. For kSigmoid and kSqrtSoftplus.
  bool shared_logits = false;

  // The last this many of the E experts compute nothing. Their choices keep their ids and weights,
  // and add up in `residual_weights`.
  int zero_experts = 0;

  // With `replicas`, an expert's n-th choice in the batch goes to its replica number
  // (n + replica_rotation) modulo its replica count.
  int replica_rotation = 0;

  static void Visit(auto& self, auto&& visit) {
    visit("top_k", self.top_k);
    visit("score", self.score);
    visit("groups", self.groups);
    visit("top_groups", self.top_groups);
    visit("group_terms", self.group_terms);
    visit("renormalize", self.renormalize);
    visit("scale", self.scale);
    visit("norm_order", self.norm_order);
    visit("norm_epsilon", self.norm_epsilon);
    visit("soft_cap", self.soft_cap);
    visit("jitter", self.jitter);
    visit("shared_experts", self.shared_experts);
    visit("shared_weight", self.shared_weight);
    visit("shared_logits", self.shared_logits);
    visit("zero_experts", self.zero_experts);
    visit("replica_rotation", self.replica_rotation);
  }
  bool operator==(const RouterOptions&) const = default;
};

}  // namespace moed
