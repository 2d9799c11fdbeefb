#pragma once

#include <string>

#include "absl/status/status.h"
#include "google/protobuf/message.h"
#include "moed/models/model_options.h"

namespace moed {

// Sets the fields that `json` names, in protobuf JSON, and leaves the others as they are. So false
// and 0 override too; a list is replaced, and null clears a field. An enum value may drop its
// prefix and be in any case: "sigmoid". After an error, some of the fields may have been set.
absl::Status ApplyOptions(const std::string& json, google::protobuf::Message& request);

// Sets those of the model's options that this kind of request has. Each of the model's `inputs`
// that the request lacks, such as `bias`, is set to an empty tensor, which fails the call unless it
// is replaced. An Unpermute loses its `weights` if the model applies them before the experts.
absl::Status ApplyModel(const ModelOptions& model, google::protobuf::Message& request);

}  // namespace moed
