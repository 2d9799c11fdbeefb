#include "moed/models/config/blocks.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "moed/kernels/core/limits.h"

namespace moed::internal::blocks {
namespace {

using enum ExpertActivation;

// The models' own code reads a limit of 0 as no limit, while transformers clamps every value to 0.
float ReadLimit(Settings& settings, double fallback) {
  const double limit = settings.Number({"swiglu_limit"}, fallback).value_or(0);
  if (limit <= 0) settings.Reject("swiglu_limit: is null or not positive");
  return limit;
}

void Axk2(Settings& /*settings*/, BlockRules& rules) {
  if (rules.options.router.top_groups < rules.options.router.groups) {
    rules.foreign_gate = "its router can pick an expert outside the groups that it chose";
  }
}

void Cohere2(Settings& settings, BlockRules& rules) {
  if (rules.shared_inner_size == 0) return;
  const std::string strategy = settings.Text({"shared_expert_combination_strategy"}, "average");
  if (strategy == "average") {
    rules.options.router.scale /= 2;
    rules.halve_shared = true;
  } else if (strategy != "sum") {
    settings.Reject("shared_expert_combination_strategy: is " + strategy +
                    ", expected sum or average");
  }
}

void Dbrx(Settings& settings, BlockRules& rules) {
  if (settings.Enter("ffn_act_fn")) {
    rules.options.experts.activation = ReadActivation(settings, {.activation_key = "name"});
  }
}

void DeepseekV4(Settings& settings, BlockRules& rules) {
  rules.options.experts.limit = rules.options.shared.limit = ReadLimit(settings, 10);
  if (std::ranges::count(rules.routing.inputs, "forced_ids") > 0) {
    rules.foreign_gate = "a hash layer picks its experts by the token's id";
  }
}

// Ernie divides the weights by max(sum, floor), and Route by sum + floor. The two differ only when
// the sum is near the floor. With the default floor, that takes logits about 20 apart.
void Ernie(Settings& settings, BlockRules& rules) {
  constexpr double kDefaultFloor = 1e-12;
  const double floor = settings.Number({"moe_norm_min"}, kDefaultFloor).value_or(0);
  rules.options.router.norm_epsilon = std::max(floor, 0.0);
  if (floor > kDefaultFloor) {
    rules.foreign_gate = "moe_norm_min puts a floor above 1e-12 under the sum of the weights";
  }
}

void Gemma4(Settings& /*settings*/, BlockRules& rules) {
  rules.foreign_gate = "its router does not read the experts' input, but the state before its norm";
}

void HyV4(Settings& settings, BlockRules& rules) {
  rules.options.experts = {.activation = kSilu, .limit = ReadLimit(settings, 10)};
}

void Glm5(Settings& settings, BlockRules& rules) {
  HyV4(settings, rules);
  rules.options.shared.limit = rules.options.experts.limit;
}

void PrivacyFilter(Settings& settings, BlockRules& rules) {
  const float alpha = settings.Number({"swiglu_alpha"}, 1.702).value_or(1.702);
  rules.options.experts = {
      .activation = kSwigluOai, .limit = ReadLimit(settings, 7), .alpha = alpha};
}

void GptOss(Settings& settings, BlockRules& rules) {
  PrivacyFilter(settings, rules);
  rules.options.experts.interleaved = true;
}

void Aria(Settings& /*settings*/, BlockRules& rules) { rules.options.experts.activation = kSilu; }

void Longcat(Settings& settings, BlockRules& /*rules*/) {
  if (const std::string type = settings.Text({"zero_expert_type"}, "identity");
      type != "identity") {
    settings.Reject("zero_expert_type: is " + type + ", expected identity");
  }
}

void MinimaxM3(Settings& settings, BlockRules& rules) {
  PrivacyFilter(settings, rules);
  rules.options.shared = rules.options.experts;
}

void Nemotron(Settings& settings, BlockRules& /*rules*/) {
  if (settings.Count({"moe_latent_size"}, 0).value_or(0) > 0) {
    settings.Reject(
        "moe_latent_size: is set, and moed does not run the latent projections that nemotron_h "
        "then puts around its experts");
  }
}

// A limit of 0 leaves the activation as it is.
void CapSilu(Settings& settings, Settings::Keys keys, ExpertOptions& options) {
  options.limit = settings.Number(keys, 0).value_or(0);
  if (options.limit == 0) return;
  if (options.limit < 0) settings.Reject(absl::StrCat(*keys.begin(), ": is negative"));
  if (options.activation != kSilu) {
    settings.Reject(absl::StrCat(*keys.begin(), ": is set, but the activation is not silu"));
  }
  options.activation = kCappedSilu;
}

void Step(Settings& settings, BlockRules& rules) {
  CapSilu(settings, {"swiglu_limits", "expert_swiglu_limit_list"}, rules.options.experts);
  CapSilu(settings, {"swiglu_limits_shared", "share_expert_swiglu_limit_list"},
          rules.options.shared);
}

void Dots3(Settings& settings, BlockRules& rules) {
  if (rules.inner_size == 0) return;  // reading the size has already recorded an error
  const int64_t count = rules.shared_inner_size / rules.inner_size;
  const int64_t width =
      count * settings.Count({"shared_experts_intermediate_size"}, 1536).value_or(0);
  if (width > kMaxWidth) settings.Reject("shared_experts_intermediate_size: is too large");
  rules.shared_inner_size = static_cast<int>(std::min<int64_t>(width, kMaxWidth));
}

void Kolibri(Settings& /*settings*/, BlockRules& rules) {
  rules.foreign_gate = "its router adds the bias to the logits, and not to their scores";
}

constexpr char kInner[] = "intermediate_size";

}  // namespace

const Block kQwen3 = {};
const Block kOlmoe = {.inner_key = kInner};
const Block kQwen2 = {.shared_names = "shared_expert",
                      .shared_gate = "shared_expert_gate",
                      .shared = Shared::kByWidth};
const Block kQwen3Vl = {.axes = Axes::kEither};

const Block kDeepseekV2 = {.shared = Shared::kByCount, .shared_count = 2};
const Block kDeepseekV3 = {.shared = Shared::kByCount};
const Block kDeepseekV4 = {.names = "ffn mlp",
                           .score_bias = "gate.bias gate.e_score_correction_bias",
                           .shared = Shared::kLikeOneExpert,
                           .adjust = DeepseekV4};
const Block kAfmoe = {.gate = "router.gate",
                      .score_bias = "expert_bias",
                      .shared = Shared::kByCount,
                      .shared_count = 2};
const Block kAxk2 = {.shared = Shared::kByCount, .adjust = Axk2};
const Block kBailing = {.score_bias = "gate.expert_bias gate.e_score_correction_bias",
                        .shared = Shared::kByCount,
                        .adjust = Step};
const Block kDots3 = {.shared = Shared::kByCount, .adjust = Dots3};
const Block kFlint = {.shared_names = "shared_expert", .shared = Shared::kByWidth};
const Block kKolibri = {.shared = Shared::kByWidth, .adjust = Kolibri};
// As published, the block's parts lie directly under the layer, and a dense one is feed_forward.
const Block kMistralLarge4 = {.names = "experts mlp feed_forward", .shared = Shared::kByCount};
const Block kCohere2 = {
    .inner_key = kInner, .shared = Shared::kByCount, .shared_count = 0, .adjust = Cohere2};
const Block kErnie = {
    .score_bias = "moe_statics.e_score_correction_bias gate.moe_statics.e_score_correction_bias",
    .shared_biases_key = "use_bias",
    .shared = Shared::kByCount,
    .shared_count = 2,
    .adjust = Ernie};
const Block kExaone = {.score_bias = "e_score_correction_bias gate.e_score_correction_bias",
                       .shared = Shared::kByCount};
const Block kGlm5 = {.shared = Shared::kByCount, .adjust = Glm5};
const Block kHunyuan = {.gate = "gate.wg",
                        .shared_names = "shared_mlp",
                        .inner_key = kInner,
                        .shared = Shared::kLikeOneExpert};
const Block kHyV3 = {.gate = "router.gate gate",
                     .score_bias = "expert_bias e_score_correction_bias",
                     .shared_names = "shared_mlp shared_experts",
                     .shared = Shared::kByCount};
const Block kHyV4 = {.shared = Shared::kByCount, .adjust = HyV4};
const Block kKimiLinear = {.names = "block_sparse_moe mlp", .shared = Shared::kByCount};
const Block kLaguna = {.score_bias = "experts.e_score_correction_bias gate.e_score_correction_bias",
                       .shared_names = "shared_expert shared_experts",
                       .shared = Shared::kByWidth};
const Block kLongcat = {.gate = "router.classifier",
                        .score_bias = "router.e_score_correction_bias",
                        .inner_key = "expert_ffn_hidden_size",
                        .adjust = Longcat};
const Block kNemotron = {.names = "mixer",
                         .activation_key = "mlp_hidden_act",
                         .activation = "relu2",
                         .shared = Shared::kByWidth,
                         .adjust = Nemotron};
const Block kStep = {.names = "moe mlp",
                     .score_bias = "router_bias gate.e_score_correction_bias",
                     .shared_beside = "share_expert",
                     .activation_key = nullptr,
                     .shared = Shared::kByWidth,
                     .adjust = Step};

const Block kMixtral = {.names = "block_sparse_moe mlp",
                        .gate = "gate router",
                        .score_bias = "e_score_correction_bias",
                        .inner_key = kInner};
const Block kMinimaxM3 = {.names = "block_sparse_moe mlp",
                          .score_bias = "e_score_correction_bias gate.e_score_correction_bias",
                          .inner_key = kInner,
                          .activation_key = nullptr,
                          .shared = Shared::kByWidth,
                          .adjust = MinimaxM3};
// The shared_mlp of some Granites is no part of the block: their layer adds it.
const Block kGranite = {
    .names = "block_sparse_moe", .gate = "router.layer router", .inner_key = kInner};
const Block kJamba = {.names = "feed_forward", .gate = "router", .inner_key = kInner};
const Block kLfm2 = {
    .names = "feed_forward", .score_bias = "expert_bias", .activation_key = nullptr};
const Block kGemma4 = {.names = "experts",
                       .activation_key = "hidden_activation",
                       .activation = "gelu_pytorch_tanh",
                       .adjust = Gemma4};

const Block kAria = {.gate = "router",
                     .inner_key = kInner,
                     .shared = Shared::kByCount,
                     .shared_count = 2,
                     .axes = Axes::kInOut,
                     .adjust = Aria};
const Block kDbrx = {.names = "ffn",
                     .gate = "router.layer",
                     .hidden_key = "d_model",
                     .section = "ffn_config",
                     .inner_key = "ffn_hidden_size",
                     .activation_key = nullptr,
                     .axes = Axes::kInnerByHidden,
                     .adjust = Dbrx};
const Block kGptOss = {.gate = "router",
                       .inner_key = kInner,
                       .activation_key = nullptr,
                       .axes = Axes::kInOut,
                       .biases = true,
                       .adjust = GptOss};
const Block kPrivacyFilter = {.gate = "router",
                              .inner_key = kInner,
                              .activation_key = nullptr,
                              .axes = Axes::kInOut,
                              .biases = true,
                              .adjust = PrivacyFilter};
const Block kLlama4 = {.names = "feed_forward",
                       .gate = "router",
                       .shared_names = "shared_expert",
                       .inner_key = kInner,
                       .shared = Shared::kLikeOneExpert,
                       .axes = Axes::kInOut};

const Block kAxk1 = {.refusal = "its block ends with a norm"};
const Block kDoge = {.refusal = "its experts are single vectors, found by pairs of keys"};
const Block kErgo = {.refusal = "a norm follows each of its experts"};
const Block kErnieVl = {.refusal = "text and image tokens have separate gates and experts"};
const Block kInkling = {.refusal = "its router weighs each of several shared experts"};
const Block kInkling2 = {.refusal = "its experts cap their gate and up values by tanh"};
const Block kMuseSpark = {.refusal = "a norm follows each of its experts"};
const Block kJetMoe = {.refusal = "its block adds a bias after the experts"};
const Block kNllb = {.refusal = "its router takes a padding mask, and drops tokens by capacity"};
const Block kSwitch = {.refusal = "its router drops tokens by a capacity for each sequence"};
const Block kTalker = {.refusal =
                           "it has no checkpoint of its own, and Qwen3-Omni's gives the thinker"};
const Block kZaya = {.refusal = "its router is a network that carries state between layers"};

}  // namespace moed::internal::blocks
