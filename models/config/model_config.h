#pragma once

#include <optional>
#include <string>

#include "moed/models/config/model_table.h"
#include "moed/models/config/settings.h"
#include "moed/models/model_options.h"

namespace moed::internal {

// Moves to the language model of a multimodal config, and returns the type whose rules apply.
std::string EnterLanguageModel(Settings& settings);

// Null for an unknown type, which `settings` then refuse.
const Model* RequireModel(Settings& settings, const std::string& type);

// Without the layers for multi-token prediction. Nullopt where the config does not say.
std::optional<int> CountLayers(Settings& settings, const Model& row);

// All but the model_type. It may move into a section of the config.
ModelOptions ReadRouting(Settings& settings, const Model& row);

}  // namespace moed::internal
