#pragma once

#include <stop_token>

#include "absl/status/status.h"
#include "moed/server/log.h"
#include "moed/server/runtime/layers/served_model.h"

namespace moed::server {

// Loads the weights, and shows how far it is in the log and on a terminal. It soon ends with
// CANCELLED when asked to stop.
absl::Status LoadWithProgress(ServedModel& model, Runtime& runtime, const Log& log,
                              const std::stop_token& stop);

}  // namespace moed::server
