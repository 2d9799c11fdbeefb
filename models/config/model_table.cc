// The models of transformers 5.27. A factor that a model applies to the sum of its routed experts
// is folded into `scale`, so that Unpermute gives what the layer adds to its shared experts.

#include "moed/models/config/model_table.h"

#include <cmath>
#include <numbers>
#include <optional>

#include "absl/strings/str_split.h"
#include "moed/models/config/blocks.h"

namespace moed::internal {
namespace {

using enum Renormalize;
using enum Score;

constexpr Family kPlainSoftmax = {kSoftmax, kNever};
// A softmax over the K largest logits is the same as renormalizing the full softmax.
constexpr Family kMixtral = {kSoftmax, kAlways};
constexpr Family kQwen2 = {kSoftmax, kOffByDefault};
constexpr Family kQwen3Next = {kSoftmax, kOnByDefault};
constexpr Family kBiasedSoftmax = {kSoftmax, kNever, true};
constexpr Family kErnie = {kSoftmax, kAlways, true};
constexpr Family kBiasedSigmoid = {kSigmoid, kAlways, true};
constexpr Family kDeepseekV2 = {kSoftmax, kNever, false, 1};
constexpr Family kDeepseekV3 = {kSigmoid, kOnByDefault, true, 2};

void Cohere2(Settings& settings, ModelOptions& model) {
  const std::string score = settings.Text({"expert_selection_fn"}, "softmax");
  if (score == "softmax") {
    model.router.renormalize = true;
  } else if (score == "sigmoid") {
    model.router.score = kSigmoid;
  } else {
    settings.Refuse("expert_selection_fn: is " + score + ", expected softmax or sigmoid");
  }
}

void Dbrx(Settings& settings, ModelOptions& model) {
  const std::optional<double> order = settings.Number({"moe_normalize_expert_weights"}, 1);
  model.router.renormalize = order.has_value();
  model.router.norm_order = order.value_or(1);
  if (model.router.norm_order < 1) settings.Refuse("moe_normalize_expert_weights: is below 1");
}

void DeepseekV2(Settings& settings, ModelOptions& model) {
  const std::string method = settings.Text({"topk_method"}, "greedy");
  if (method == "greedy") {
    model.router.groups = 0;
  } else if (method != "group_limited_greedy") {
    settings.Refuse("topk_method: is " + method + ", expected greedy or group_limited_greedy");
  }
}

bool IsHashLayer(Settings& settings) {
  const std::optional<int> layer = settings.layer();
  if (!layer.has_value()) return false;
  const int hash_layers = settings.Count({"num_hash_layers"}, 3).value_or(3);
  return settings.Text({"mlp_layer_types"}, *layer < hash_layers ? "hash_moe" : "") == "hash_moe";
}

void DeepseekV4(Settings& settings, ModelOptions& model) {
  const std::string score = settings.Text({"scoring_func"}, "sqrtsoftplus");
  if (score == "sigmoid") {
    model.router.score = kSigmoid;
  } else if (score != "sqrtsoftplus") {
    settings.Refuse("scoring_func: is " + score + ", expected sqrtsoftplus or sigmoid");
  }
  if (IsHashLayer(settings)) model.inputs = {"forced_ids"};
}

// The router finds an expert by a pair of keys, so it can reach only a square number of experts.
void Doge(Settings& /*settings*/, ModelOptions& model) {
  const int keys = static_cast<int>(std::sqrt(model.num_experts));
  model.num_experts = keys * keys;
}

// Ernie divides by max(sum, moe_norm_min), which is the sum as long as that floor is tiny.
void Ernie(Settings& settings, ModelOptions& /*model*/) {
  if (settings.Number({"moe_norm_min"}, 0).value_or(0) > 1e-6) {
    settings.Refuse("moe_norm_min: is above 1e-6, and moed puts no floor under the weights' sum");
  }
}

void Gemma4(Settings& /*settings*/, ModelOptions& model) { model.inputs = {"expert_scales"}; }

void Inkling(Settings& settings, ModelOptions& model) {
  model.router.shared_experts = settings.Count({"n_shared_experts"}, 2).value_or(0);
  model.router.shared_logits = model.router.shared_experts > 0;
  model.num_experts += model.router.shared_experts;
  model.inputs.emplace_back("expert_scales");  // the learned global_scale
}

void Inkling2(Settings& settings, ModelOptions& /*model*/) {
  if (const std::string score = settings.Text({"scoring_func"}, "sigmoid"); score != "sigmoid") {
    settings.Refuse("scoring_func: is " + score + ", expected sigmoid");
  }
}

// Kolibri adds its bias to the logits and Route adds it to the scores, so the caller must choose.
void Kolibri(Settings& /*settings*/, ModelOptions& model) { model.inputs = {"forced_ids"}; }

void Laguna(Settings& settings, ModelOptions& model) {
  model.router.soft_cap =
      std::fmax(settings.Number({"moe_router_logit_softcapping"}, 0).value_or(0), 0);
  if (settings.Flag({"moe_apply_router_weight_on_input"}, false)) {
    settings.Refuse("moe_apply_router_weight_on_input: is true, which transformers does not run");
  }
}

void Lfm2(Settings& settings, ModelOptions& model) {
  if (model.router.renormalize) model.router.norm_epsilon = 1e-6;
  if (!settings.Flag({"use_expert_bias"}, true)) model.inputs.clear();
}

void Llama4(Settings& /*settings*/, ModelOptions& model) { model.weigh_input = true; }

void Longcat(Settings& settings, ModelOptions& model) {
  model.router.zero_experts = settings.Count({"zero_expert_num"}, 256).value_or(0);
}

void Nllb(Settings& settings, ModelOptions& model) {
  if (const std::string policy = settings.Text({"second_expert_policy"}, "all"); policy != "all") {
    settings.Refuse("second_expert_policy: is " + policy + ", but moed draws no random numbers");
  }
  if (settings.Number({"moe_eval_capacity_token_fraction"}, 1).value_or(0) < 1) {
    settings.Refuse(
        "moe_eval_capacity_token_fraction: is below 1, and moed does not drop second choices "
        "ahead of first ones (layout.expert_capacity drops the last or the lightest)");
  }
  model.router.scale = 1 - settings.Number({"moe_token_dropout"}, 0.2).value_or(0);
}

void Phimoe(Settings& settings, ModelOptions& model) {
  model.router.jitter = settings.Number({"router_jitter_noise"}, 0.01).value_or(0);
  if (model.router.top_k != 2)
    settings.Refuse("num_experts_per_tok: is not 2, but Phi-MoE picks 2");
}

// The last logit stands for skipping the layer.
void Zaya(Settings& /*settings*/, ModelOptions& model) { model.router.zero_experts = 1; }

constexpr Model kModels[] = {
    {"afmoe", kBiasedSigmoid, {64, 6, 1}, blocks::kAfmoe, {.scale_key = "route_scale"}},
    {"aria aria_text", kMixtral, {8, 2}, blocks::kAria},
    {"axk1", kDeepseekV3, {192, 8, 2.5, 8, 4}, blocks::kAxk1},
    {"axk2", kDeepseekV3, {128, 8, 2.5}, blocks::kAxk2},
    {"bailing_hybrid", kDeepseekV3, {512, 8, 2.5, 8, 4}, blocks::kBailing},
    {"beam", kDeepseekV3, {256, 8, 2.5, 8, 4}, blocks::kQwen3},
    {"cohere2_moe", kQwen3Next, {8, 2}, blocks::kCohere2, {.adjust = Cohere2}},
    {"dbrx",
     kMixtral,
     {4, 1},
     blocks::kDbrx,
     {.section = "ffn_config", .layers_key = "n_layers", .adjust = Dbrx}},
    {"deepseek_ocr2 deepseek_ocr2_text deepseek_v2",
     kDeepseekV2,
     {64, 0, 1},
     blocks::kDeepseekV2,
     {.adjust = DeepseekV2}},
    {"deepseek_v3 deepseek_v32 kimi_k2 kimi_k25",
     kDeepseekV3,
     {256, 8, 2.5, 8, 4},
     blocks::kDeepseekV3},
    {"deepseek_v4",
     {kSqrtSoftplus, kAlways, true},
     {256, 6, 1.5},
     blocks::kDeepseekV4,
     {.adjust = DeepseekV4}},
    {"diffusion_gemma diffusion_gemma_text", kMixtral, {}, blocks::kGemma4, {.adjust = Gemma4}},
    {"doge", kMixtral, {16384, 64}, blocks::kDoge, {.enabled_by = "is_moe", .adjust = Doge}},
    {"dots1", {kSigmoid, kOffByDefault, true, 2}, {0, 0, 1, 1, 1}, blocks::kDeepseekV3},
    {"dots3_note dots3_note_text", kDeepseekV3, {256, 8, 1, 1, 1}, blocks::kDots3},
    {"ergo",
     kBiasedSigmoid,
     {256, 8, 2 * std::numbers::sqrt2},
     blocks::kErgo,
     {.scale_key = "moe_routed_scaling_factor"}},
    {"ernie4_5_moe", kErnie, {64, 6}, blocks::kErnie, {.adjust = Ernie}},
    {"ernie4_5_moe_vl ernie4_5_vl_moe ernie4_5_vl_moe_text",
     kErnie,
     {64, 6},
     blocks::kErnieVl,
     {.by_modality = true, .adjust = Ernie}},
    {"exaone_moe", kDeepseekV3, {64, 8, 2.5, 1, 1}, blocks::kExaone},
    {"flex_olmo", kQwen2, {7, 5}, blocks::kOlmoe},
    {"flint", {kSigmoid, kOnByDefault}, {256, 6}, blocks::kFlint},
    {"gemma4 gemma4_text",
     kMixtral,
     {},
     blocks::kGemma4,
     {.enabled_by = "enable_moe_block", .adjust = Gemma4}},
    {"glm4_moe glm4v_moe glm4v_moe_text", kDeepseekV3, {128, 8, 1, 1, 1}, blocks::kDeepseekV3},
    {"glm4_moe_lite", kDeepseekV3, {64, 4, 1.8, 1, 1}, blocks::kDeepseekV3},
    {"glm5_next glm5_next_text", kDeepseekV3, {288, 8, 2.5, 1, 1}, blocks::kGlm5},
    {"glm_moe_dsa", kDeepseekV3, {256, 8, 2.5, 1, 1}, blocks::kDeepseekV3},
    {"gpt_oss", kMixtral, {128, 4}, blocks::kGptOss},
    {"granitemoe granitemoe_swa granitemoehybrid granitemoeshared",
     kMixtral,
     {8, 2},
     blocks::kGranite},
    {"hunyuan_v1_moe", kMixtral, {1, 1}, blocks::kHunyuan},
    {"hy_v3",
     kBiasedSigmoid,
     {192, 8, 2.826},
     blocks::kHyV3,
     {.scale_key = "router_scaling_factor"}},
    {"hy_v4 hy_v4_vl hy_v4_vl_text", kDeepseekV3, {256, 8, 2.827, 1, 1}, blocks::kHyV4},
    {"inkling_mm_model inkling_text",
     kBiasedSigmoid,
     {256, 6, 8},
     blocks::kInkling,
     {.scale_key = "route_scale", .adjust = Inkling}},
    {"inkling2 inkling2_text",
     kBiasedSigmoid,
     {384, 8, 8},
     blocks::kInkling2,
     {.scale_key = "route_scale", .adjust = Inkling2}},
    {"inkling2_loop inkling2_loop_text",
     kBiasedSigmoid,
     {128, 8, 8},
     blocks::kInkling2,
     {.scale_key = "route_scale", .adjust = Inkling2}},
    {"jamba", kPlainSoftmax, {16, 2}, blocks::kJamba},
    {"jetmoe", kMixtral, {8, 2}, blocks::kJetMoe},
    {"kimi_linear", kDeepseekV3, {256, 8, 2.446, 1, 1}, blocks::kKimiLinear},
    {"kolibri1 kolibri1_1",
     {kSigmoid, kOffByDefault},
     {384, 6},
     blocks::kKolibri,
     {.adjust = Kolibri}},
    {"laguna",
     kBiasedSigmoid,
     {256, 8, 1},
     blocks::kLaguna,
     {.scale_key = "moe_routed_scaling_factor", .adjust = Laguna}},
    {"lara_mini", kQwen3Next, {128, 4}, blocks::kFlint},
    {"lfm2_moe", {kSigmoid, kOnByDefault, true}, {32, 4, 1}, blocks::kLfm2, {.adjust = Lfm2}},
    {"llama4 llama4_text", {kSigmoid, kNever}, {16, 1}, blocks::kLlama4, {.adjust = Llama4}},
    {"longcat_flash",
     kBiasedSoftmax,
     {512, 12, 6},
     blocks::kLongcat,
     {.layers_key = "num_layers", .adjust = Longcat}},
    {"mellum", kQwen3Next, {64, 8}, blocks::kQwen3},
    {"mimo_v2_flash", kDeepseekV3, {256, 8, 1, 1, 1}, blocks::kQwen3},
    {"minicpm5_moe", kDeepseekV3, {160, 16, 3.66, 1, 1}, blocks::kDeepseekV3},
    {"minimax mixtral", kMixtral, {8, 2}, blocks::kMixtral},
    {"minimax_m2", kBiasedSigmoid, {256, 8}, blocks::kMixtral},
    {"minimax_m3_vl minimax_m3_vl_text", kBiasedSigmoid, {128, 4, 2}, blocks::kMinimaxM3},
    {"mistral4", {kSoftmax, kOnByDefault, false, 2}, {128, 4, 1, 1, 1}, blocks::kDeepseekV3},
    {"mistral_large4 mistral_large4_text",
     {kSoftmax, kAlways, false, 2},
     {128, 4, 1, 1, 1},
     blocks::kMistralLarge4},
    {"muse_spark muse_spark_text", kBiasedSigmoid, {256, 8, 1}, blocks::kMuseSpark},
    {"nemotron_h", kDeepseekV3, {8, 2, 1, 1, 1}, blocks::kNemotron},
    {"nllb-moe", kMixtral, {128, 2}, blocks::kNllb, {.adjust = Nllb}},
    {"olmoe", kQwen2, {64, 8}, blocks::kOlmoe},
    // Its router divides the weights by K, and its block multiplies by K again.
    {"openai_privacy_filter", kMixtral, {128, 4}, blocks::kPrivacyFilter},
    {"phimoe", {kSparseMixer, kNever}, {16, 2}, blocks::kMixtral, {.adjust = Phimoe}},
    {"qwen2_moe", kQwen2, {60, 4}, blocks::kQwen2},
    {"qwen3_5_moe qwen3_5_moe_text", kMixtral, {256, 8}, blocks::kQwen2},
    {"qwen3_moe", kQwen2, {128, 8}, blocks::kQwen3},
    {"qwen3_next qwen4_exp qwen4_exp_text qwen4_moe qwen4_moe_text",
     kQwen3Next,
     {512, 10},
     blocks::kQwen2},
    {"qwen3_omni_moe qwen3_omni_moe_thinker qwen3_omni_moe_text",
     kQwen3Next,
     {128, 8},
     blocks::kQwen3},
    {"qwen3_omni_moe_talker_text", kQwen2, {128, 8}, blocks::kTalker},
    {"qwen3_vl_moe qwen3_vl_moe_text", kMixtral, {60, 4}, blocks::kQwen3Vl},
    {"solar_open", kDeepseekV3, {128, 8, 1, 1, 1}, blocks::kDeepseekV3},
    {"step3p5 step3p7",
     kBiasedSigmoid,
     {288, 8, 1},
     blocks::kStep,
     {.scale_key = "moe_router_scaling_factor"}},
    {"switch_transformers", kPlainSoftmax, {8, 1}, blocks::kSwitch},
    {"unlimited_ocr unlimited_ocr_text",
     kDeepseekV2,
     {64, 6, 1, 1, 1},
     blocks::kDeepseekV2,
     {.adjust = DeepseekV2}},
    {"zaya", kBiasedSoftmax, {16, 1}, blocks::kZaya, {.adjust = Zaya}},
};

}  // namespace

std::span<const Model> Models() { return kModels; }

std::vector<std::string> TypesOf(const Model& model) { return absl::StrSplit(model.types, ' '); }

}  // namespace moed::internal
