// Between safetensors files and the API's tensors.
#pragma once

#include <map>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "moed/models/safetensors.h"
#include "moed/v1/tensor.pb.h"

namespace moed::cli {

absl::StatusOr<v1::Tensor> ToTensor(const StoredTensor& stored, std::string_view data);
// The same, but it also takes U16, which the API lacks, and gives it as I32.
absl::StatusOr<v1::Tensor> ToIds(StoredTensor stored, std::string_view data);

// The tensors must have their elements in `data`. After an error the file is as it was.
absl::Status WriteSafetensors(const std::string& path,
                              const std::map<std::string, const v1::Tensor*>& tensors);

}  // namespace moed::cli
