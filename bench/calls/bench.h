// What `moectl bench` runs: whole calls to a server, each beside a bare gRPC echo.
#pragma once

#include <string>

#include "absl/status/status.h"
#include "moed/client/cpp/call_options.h"

namespace moed::bench {

struct Options {
  std::string filter;
  absl::Duration time = absl::Milliseconds(500);  // for each case, and again for its echo
  int rate = 2000;                                // calls a second in the open loop
  bool json = false;

  bool operator==(const Options&) const = default;
};

// Runs the chosen cases against each of the comma-separated addresses, and prints their figures.
// It forks, so the process must not have used gRPC yet.
absl::Status Run(const std::string& addresses, const ClientOptions& client, const Options& options);

}  // namespace moed::bench
