#include "moed/models/model_options.h"

#include <algorithm>
#include <filesystem>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "moed/models/model_table.h"
#include "moed/models/read_file.h"
#include "moed/models/settings.h"

namespace moed {
namespace {

using internal::Model;
using internal::Renormalize;
using internal::Settings;

std::vector<std::string> TypesOf(const Model& model) { return absl::StrSplit(model.types, ' '); }

const Model* FindModel(const std::string& type) {
  for (const Model& model : internal::Models()) {
    const std::vector<std::string> types = TypesOf(model);
    if (std::ranges::find(types, type) != types.end()) return &model;
  }
  return nullptr;
}

// Moves to the language model of a multimodal config, and returns the type whose rules apply. A
// known wrapper fixes its language model whatever that calls itself; Kimi K2.5 and wrappers such as
// LLaVA take any.
std::string EnterLanguageModel(Settings& settings) {
  std::string type = settings.Text({"model_type"});
  while (settings.Enter("thinker_config") || settings.Enter("text_config") ||
         settings.Enter("llm_config")) {
    if (FindModel(type) == nullptr || type == "kimi_k25")
      type = settings.Text({"model_type"}, type);
  }
  return type;
}

void RefuseType(Settings& settings, const std::string& type) {
  if (type.empty()) {
    settings.Refuse("model_type: is missing");
  } else if (type == "vitpose" || type == "vitpose_backbone") {
    settings.Reject("model_type: " + type +
                    " has no router. Give its dataset index as `ids` to Plan or Permute, with the "
                    "option layout.num_experts");
  } else {
    settings.Refuse("model_type: \"" + type + "\" is not a MoE model that moed knows");
  }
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
  const auto& [types, family, defaults, quirks] = row;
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

ModelOptions ReadRouting(Settings& settings, const Model& row) {
  const internal::Quirks& quirks = row.quirks;
  if (quirks.enabled_by != nullptr && !settings.Flag({quirks.enabled_by}, false)) {
    settings.Reject(absl::StrCat(quirks.enabled_by, ": is not true, so the model has no experts"));
  }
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

}  // namespace

absl::StatusOr<ModelOptions> ParseModelConfig(std::string_view config_json,
                                              std::optional<int> layer) {
  absl::StatusOr<Settings> settings = Settings::Parse(config_json, layer);
  if (!settings.ok()) return settings.status();
  std::string type = EnterLanguageModel(*settings);
  const Model* model = FindModel(type);
  if (model == nullptr) {
    RefuseType(*settings, type);
    return settings->status();
  }
  ModelOptions options = ReadRouting(*settings, *model);
  if (!settings->status().ok()) return settings->status();
  options.model_type = std::move(type);
  return options;
}

absl::StatusOr<ModelOptions> LoadModelConfig(const std::string& path, std::optional<int> layer) {
  std::error_code unreadable;  // ReadFile reports it
  const std::string file = std::filesystem::is_directory(path, unreadable)
                               ? (std::filesystem::path(path) / "config.json").string()
                               : path;
  // So that a model's weights, given by mistake, are not read to their end.
  const absl::StatusOr<std::string> text = ReadFile(file, /*max_mib=*/64);
  if (!text.ok()) return text.status();
  absl::StatusOr<ModelOptions> options = ParseModelConfig(*text, layer);
  if (options.ok()) return options;
  return absl::InvalidArgumentError(absl::StrCat(file, ": ", options.status().message()));
}

std::vector<std::string> KnownModelTypes() {
  std::vector<std::string> types;
  for (const Model& model : internal::Models()) {
    for (std::string& type : TypesOf(model)) types.push_back(std::move(type));
  }
  std::ranges::sort(types);
  return types;
}

}  // namespace moed
