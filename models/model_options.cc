#include "moed/models/model_options.h"

#include <algorithm>
#include <filesystem>
#include <utility>

#include "moed/kernels/core/status_macros.h"
#include "moed/models/config/model_config.h"
#include "moed/models/errors.h"
#include "moed/models/hub.h"
#include "moed/models/read_file.h"

namespace moed {
namespace {

using internal::Invalid;
using internal::Settings;

void SelectLayer(Settings& settings, const internal::Model& row, int layer) {
  if (const std::optional<int> count = CountLayers(settings, row)) {
    // A layer for multi-token prediction routes as the others do.
    const int all = *count + settings.Count({"num_nextn_predict_layers"}, 0).value_or(0);
    if (layer >= all) {
      settings.Reject(
          absl::StrCat(row.quirks.layers_key, ": is ", *count, ", but layer is ", layer));
    }
  }
  settings.set_layer(layer);
}

}  // namespace

absl::StatusOr<ModelOptions> ParseModelConfig(std::string_view config_json,
                                              std::optional<int> layer) {
  if (layer && *layer < 0) return Invalid("layer: is ", *layer, ", expected 0 or more");
  MOED_ASSIGN_OR_RETURN(Settings settings, Settings::Parse(config_json));
  std::string type = EnterLanguageModel(settings);
  ModelOptions options;
  if (const internal::Model* row = RequireModel(settings, type)) {
    if (layer) SelectLayer(settings, *row, *layer);
    options = ReadRouting(settings, *row);
  }
  if (settings.refused()) {
    return Invalid(settings.status().message(),
                   ". In place of the model, give the options layout.num_experts, router.top_k and "
                   "router.score, and where the model has them router.renormalize, router.scale, "
                   "router.groups and router.top_groups");
  }
  MOED_RETURN_IF_ERROR(settings.status());
  options.model_type = std::move(type);
  return options;
}

absl::StatusOr<ModelOptions> LoadModelConfig(const std::string& path, std::optional<int> layer) {
  MOED_ASSIGN_OR_RETURN(std::filesystem::path file, internal::FindModelPath(path));
  std::error_code unreadable;  // ReadFile reports it
  if (std::filesystem::is_directory(file, unreadable)) file /= "config.json";
  MOED_ASSIGN_OR_RETURN(const std::string text, ReadFile(file, internal::kMaxConfigMib));
  return internal::Within(file, ParseModelConfig(text, layer));
}

std::vector<std::string> KnownModelTypes() {
  std::vector<std::string> types;
  for (const internal::Model& model : internal::Models()) {
    for (std::string& type : TypesOf(model)) types.push_back(std::move(type));
  }
  std::ranges::sort(types);
  return types;
}

}  // namespace moed
