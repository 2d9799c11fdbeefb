#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "moed/kernels/route/router_options.h"

namespace moed {

// What a Hugging Face config.json says about a model's MoE layers. See docs/routers.md.
struct ModelOptions {
  // The model_type whose rules were followed.
  std::string model_type;
  RouterOptions router;
  int num_experts = 0;       // a layout's, so without the zero experts
  bool weigh_input = false;  // for Permute and Dispatch, as in Llama 4
  // Route's inputs that this model keeps in its checkpoint, such as "bias".
  std::vector<std::string> inputs;

  bool operator==(const ModelOptions&) const = default;
};

// `layer` is needed only where the config's layers differ. An unknown model, a layer that it
// does not have, or a setting that moed cannot reproduce is INVALID_ARGUMENT.
absl::StatusOr<ModelOptions> ParseModelConfig(std::string_view config_json,
                                              std::optional<int> layer = std::nullopt);

// The same for a file, a checkpoint's folder, or a hub name that the Hugging Face cache holds. An
// error starts with the file's path.
absl::StatusOr<ModelOptions> LoadModelConfig(const std::string& path,
                                             std::optional<int> layer = std::nullopt);

// Every model_type that is known, sorted.
std::vector<std::string> KnownModelTypes();

}  // namespace moed
