#include "moed/models/config/model_config.h"

#include <algorithm>
#include <vector>

#include "absl/strings/str_cat.h"

namespace moed::internal {
namespace {

const Model* FindModel(const std::string& type) {
  for (const Model& model : Models()) {
    const std::vector<std::string> types = TypesOf(model);
    if (std::ranges::find(types, type) != types.end()) return &model;
  }
  return nullptr;
}

// LongCat-Flash was published without a model_type.
std::string TypeOf(Settings& settings) {
  const std::vector<std::string> longcat = {"LongcatFlashForCausalLM"};
  return settings.Text({"model_type"},
                       settings.List("architectures") == longcat ? "longcat_flash" : "");
}

int RequiredCount(Settings& settings, Settings::Keys keys, int fallback, const char* meaning) {
  const int count = settings.Count(keys, fallback).value_or(0);
  if (count == 0) {
    settings.Refuse(absl::StrCat(*keys.begin(), " (", meaning, "): is missing, null or 0"));
  }
  return count;
}

bool Renormalizes(Settings& settings, Renormalize rule) {
  if (rule == Renormalize::kNever || rule == Renormalize::kAlways) {
    return rule == Renormalize::kAlways;
  }
  return settings.Flag({"norm_topk_prob", "moe_renormalize"}, rule == Renormalize::kOnByDefault);
}

ModelOptions ReadFamily(Settings& settings, const Model& row) {
  const auto& [types, family, defaults, block, quirks] = row;
  ModelOptions model = {.router = {.score = family.score, .group_terms = family.group_terms}};
  model.num_experts = RequiredCount(
      settings, {"num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"},
      defaults.experts, "the number of routed experts");
  model.router.top_k = RequiredCount(settings,
                                     {"num_experts_per_tok", "num_experts_per_token",
                                      "top_k_experts", "moe_k", "moe_topk", "moe_top_k"},
                                     defaults.top_k, "the number of experts per token");
  model.router.renormalize = Renormalizes(settings, family.renormalize);
  if (defaults.scale != 0) {
    model.router.scale = settings.Number({quirks.scale_key}, defaults.scale).value_or(1);
  }
  if (family.group_terms != 0) {
    model.router.groups =
        settings.Count({"n_group", "num_expert_group"}, defaults.groups).value_or(0);
    model.router.top_groups = settings.Count({"topk_group"}, defaults.top_groups).value_or(0);
  }
  if (family.biased) model.inputs = {"bias"};
  return model;
}

// Checkpoints carry keys that their own code reads and transformers ignores. Where those name
// another router than the model's, either answer would be a guess.
void RefuseContradictions(Settings& settings, const RouterOptions& router) {
  constexpr const char* kScores[] = {"softmax", "sigmoid", "sqrt_softplus", "sparse_mixer"};
  const char* own = kScores[static_cast<int>(router.score)];
  for (const char* key :
       {"scoring_func", "score_func", "moe_router_activation", "moe_router_activation_func"}) {
    const std::string score = settings.Text({key});
    if ((score == "softmax" || score == "sigmoid") && score != own) {
      settings.Refuse(absl::StrCat(key, ": is ", score, ", but this model_type scores by ", own));
    }
  }
  if (router.groups > 1 && router.group_terms == 2) {
    const std::string method = settings.Text({"topk_method"});
    if (method == "greedy" || method == "group_limited_greedy") {
      settings.Refuse("topk_method: is " + method + ", but this model_type picks by noaux_tc");
    }
  }
}

void CheckCounts(Settings& settings, const ModelOptions& model) {
  if (model.router.top_k > model.num_experts + model.router.zero_experts) {
    settings.Reject(absl::StrCat("num_experts_per_tok: is ", model.router.top_k, ", but there are ",
                                 model.num_experts, " experts"));
  }
  if (model.router.groups <= 1) return;
  if (model.num_experts % model.router.groups != 0) {
    settings.Reject(absl::StrCat("n_group: is ", model.router.groups, ", which does not divide ",
                                 model.num_experts, " experts"));
  }
  if (model.router.top_groups < 1 || model.router.top_groups > model.router.groups) {
    settings.Reject(absl::StrCat("topk_group: is ", model.router.top_groups, ", expected 1 to ",
                                 model.router.groups, " (n_group)"));
  }
}

}  // namespace

// A known wrapper fixes its language model whatever that calls itself. Kimi K2.5 and wrappers such
// as LLaVA take any.
std::string EnterLanguageModel(Settings& settings) {
  std::string type = TypeOf(settings);
  while (settings.Enter("thinker_config") || settings.Enter("text_config") ||
         settings.Enter("llm_config")) {
    if (FindModel(type) == nullptr || type == "kimi_k25") {
      type = settings.Text({"model_type"}, type);
    }
  }
  return type;
}

const Model* RequireModel(Settings& settings, const std::string& type) {
  if (const Model* row = FindModel(type)) return row;
  if (type.empty()) {
    settings.Refuse("model_type: is missing");
  } else if (type == "vitpose" || type == "vitpose_backbone") {
    settings.Reject("model_type: " + type +
                    " has no router. Give its dataset index as `ids` to Plan or Permute, with the "
                    "option layout.num_experts");
  } else {
    settings.Refuse("model_type: \"" + type + "\" is not a MoE model that moed knows");
  }
  return nullptr;
}

std::optional<int> CountLayers(Settings& settings, const Model& row) {
  // Nemotron-H lists its layers, and transformers then ignores their number.
  const auto listed = settings.List("layers_block_type");
  if (listed && !listed->empty()) return static_cast<int>(listed->size());
  const int count = settings.Count({row.quirks.layers_key}, 0).value_or(0);
  return count > 0 ? std::optional(count) : std::nullopt;
}

ModelOptions ReadRouting(Settings& settings, const Model& row) {
  const Quirks& quirks = row.quirks;
  if (quirks.enabled_by != nullptr && !settings.Flag({quirks.enabled_by}, false)) {
    settings.Reject(absl::StrCat(quirks.enabled_by, ": is not true, so the model has no experts"));
  }
  if (quirks.by_modality) settings.set_layer(0);
  if (quirks.section != nullptr) settings.Enter(quirks.section);
  ModelOptions model = ReadFamily(settings, row);
  if (quirks.adjust != nullptr) quirks.adjust(settings, model);
  RefuseContradictions(settings, model.router);
  CheckCounts(settings, model);
  if (RouterOptions& router = model.router; router.groups <= 1) {
    router.groups = router.top_groups = 0;
    router.group_terms = RouterOptions().group_terms;
  }
  return model;
}

}  // namespace moed::internal
