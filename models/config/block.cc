#include "moed/models/config/block.h"

#include <string_view>
#include <utility>

#include "absl/strings/str_cat.h"
#include "moed/kernels/core/limits.h"

namespace moed::internal {
namespace {

int RequiredWidth(Settings& settings, Settings::Keys keys) {
  const int width = settings.Count(keys, 0).value_or(0);
  if (width == 0 || width > kMaxWidth) {
    settings.Reject(absl::StrCat(*keys.begin(), ": is missing, or is not from 1 to ", kMaxWidth));
  }
  return width;
}

int SharedWidth(Settings& settings, const Block& block, int inner_size) {
  if (block.shared == Shared::kAbsent) return 0;
  if (block.shared == Shared::kLikeOneExpert) return inner_size;
  if (block.shared == Shared::kByWidth) {
    return settings
        .Count({"shared_expert_intermediate_size", "moe_shared_expert_intermediate_size",
                "shared_intermediate_size", "share_expert_dim", "share_expert_dims"},
               inner_size)
        .value_or(0);
  }
  const int64_t count =
      settings
          .Count({"n_shared_experts", "num_shared_experts", "moe_num_shared_experts"},
                 block.shared_count)
          .value_or(0);
  if (count * inner_size <= kMaxWidth) return static_cast<int>(count * inner_size);
  settings.Reject(absl::StrCat("n_shared_experts: is ", count,
                               ", and together they are wider than ", kMaxWidth));
  return 0;
}

}  // namespace

ExpertActivation ReadActivation(Settings& settings, const Block& block) {
  const std::string name = block.activation_key == nullptr
                               ? block.activation
                               : settings.Text({block.activation_key}, block.activation);
  // Whether experts have a gate matrix is the model's to say, and no setting changes it.
  if (std::string_view(block.activation) == "relu2") {
    if (name != "relu2") {
      settings.Reject(absl::StrCat(block.activation_key, ": is ", name,
                                   ", but experts without a gate matrix need relu2"));
    }
    return ExpertActivation::kReluSquared;
  }
  if (name == "gelu") return ExpertActivation::kGelu;
  if (name == "gelu_pytorch_tanh" || name == "gelu_new") return ExpertActivation::kGeluTanh;
  if (name != "silu" && name != "swish") {
    settings.Reject(absl::StrCat(block.activation_key, ": is ", name,
                                 ", expected silu, swish, gelu, gelu_new or gelu_pytorch_tanh"));
  }
  return ExpertActivation::kSilu;
}

BlockRules ReadBlock(Settings& settings, const Block& block, ModelOptions routing) {
  BlockRules rules = {.routing = std::move(routing)};
  const RouterOptions& router = rules.routing.router;
  if (rules.routing.num_experts + router.zero_experts > kMaxExperts || router.top_k > kMaxTopK) {
    settings.Reject(absl::StrCat("num_experts: moed takes at most ", kMaxExperts, " experts, and ",
                                 kMaxTopK, " for each token"));
  }
  rules.hidden_size = RequiredWidth(settings, {block.hidden_key});
  if (block.section != nullptr) settings.Enter(block.section);
  rules.inner_size = RequiredWidth(settings, {block.inner_key});
  rules.shared_inner_size = SharedWidth(settings, block, rules.inner_size);
  rules.shared_biases =
      rules.shared_inner_size > 0 && settings.Flag({block.shared_biases_key}, false);

  const ExpertActivation activation = ReadActivation(settings, block);
  rules.options = {.router = router,
                   .experts = {.activation = activation, .weigh_input = rules.routing.weigh_input},
                   .shared = {.activation = activation}};
  if (block.adjust != nullptr) block.adjust(settings, rules);
  return rules;
}

}  // namespace moed::internal
