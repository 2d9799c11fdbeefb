#pragma once

#include "absl/status/status.h"
#include "moed/client/cli/command_line.h"

namespace moed::cli {

// Reads the servers' load, writes a placement for it, and prints what that should gain.
absl::Status Place(const CommandLine& line);

}  // namespace moed::cli
