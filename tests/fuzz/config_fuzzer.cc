// Any bytes as a model's config.json.

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string_view>

#include "moed/models/model_options.h"
#include "moed/tests/fuzz/require.h"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using moed::fuzz::Require;
  // The layer comes from the size, so that a real config is a valid seed.
  constexpr std::optional<int> kLayers[] = {std::nullopt, 0, std::nullopt, 3, -1, INT32_MAX, 1};
  const auto model = moed::ParseModelConfig({reinterpret_cast<const char*>(data), size},
                                            kLayers[size % std::size(kLayers)]);
  if (!model.ok()) {
    Require(absl::IsInvalidArgument(model.status()) && !model.status().message().empty(),
            "INVALID_ARGUMENT with a cause", model.status().ToString());
    return 0;
  }
  const moed::RouterOptions& router = model->router;
  Require(router.top_k > 0 && model->num_experts > 0, "a top_k and experts", model->model_type);
  for (const float number : {router.scale, router.norm_order, router.soft_cap, router.jitter}) {
    Require(std::isfinite(number), "finite numbers", model->model_type);
  }
  return 0;
}
