#pragma once

#include <string>

#include "absl/status/statusor.h"

namespace moed::internal {

// `model` itself if that path exists. Otherwise the folder of the `main` revision that the Hugging
// Face cache holds under that name, or NOT_FOUND.
absl::StatusOr<std::string> FindModelPath(const std::string& model);

}  // namespace moed::internal
