#include <iostream>

#include "absl/synchronization/mutex.h"
#include "moed/client/cli/command_line.h"
#include "moed/client/cli/run_command.h"

int main(int argc, char** argv) {
  // Debian's abseil has this on, which makes each of gRPC's locks take a global one.
  absl::SetMutexDeadlockDetectionMode(absl::OnDeadlockCycle::kIgnore);
  const absl::StatusOr<moed::cli::CommandLine> line =
      moed::cli::ParseCommandLine({argv + 1, argv + argc});
  if (line.ok() && !line->text_to_print.empty()) {
    std::cout << line->text_to_print;
    return 0;
  }
  const absl::Status status = line.ok() ? moed::cli::RunCommand(*line) : line.status();
  if (status.ok()) return 0;
  std::cerr << "moectl: " << status.message() << "\n";
  return 1;
}
