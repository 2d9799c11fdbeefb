#pragma once

#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "moed/models/weights/tensor_index.h"

namespace moed::internal {

// Sixteen hexadecimal digits, which are the same in every process and every release.
std::string StableHash(std::string_view text);

// Sixteen hexadecimal digits. They do not depend on how the tensors are split into files, or on the
// config's encoding and white space. They tell models apart, and are no defence against a forger.
absl::StatusOr<std::string> FingerprintOf(std::string_view config, const TensorIndex& index);

}  // namespace moed::internal
