#pragma once

#include <optional>
#include <string>

#include "absl/status/statusor.h"

namespace moed {

// The whole content of a file or pipe. An error starts with the path.
absl::StatusOr<std::string> ReadFile(const std::string& path, std::optional<int> max_mib = {});

}  // namespace moed
