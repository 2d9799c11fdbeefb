// Walkers in processes of their own, as attention workers are. The threads of one process take
// turns at gRPC's one poller, and on an H100's host 64 of them make only about 70,000 calls a
// second.
#pragma once

#include <sys/types.h>

#include <cstdio>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "moed/bench/calls/echo.h"
#include "moed/client/cpp/call_options.h"
#include "nlohmann/json_fwd.hpp"

namespace moed::bench {

class WorkerProcesses {
 public:
  // Forks one for each two CPUs, so the process must not have used gRPC yet.
  static absl::StatusOr<std::unique_ptr<WorkerProcesses>> Start(const ClientOptions& client,
                                                                const EchoServer& echo);
  WorkerProcesses() = default;
  WorkerProcesses(const WorkerProcesses&) = delete;
  WorkerProcesses& operator=(const WorkerProcesses&) = delete;
  ~WorkerProcesses();

  // Spreads that many walkers of one token over the processes.
  absl::Status Connect(const std::string& address, bool unix_socket, int workers);
  // Lets them all walk, or echo as many bytes, and adds the times of their calls.
  absl::Status Walk(absl::Duration time, Samples& samples);
  absl::Status Echo(absl::Duration time, Samples& samples);
  // Checks their last answers and disconnects them. Gives the bytes that a call moved.
  absl::StatusOr<size_t> Finish();

 private:
  struct Child {
    pid_t id;
    std::FILE* socket;
  };

  absl::Status Time(const char* command, absl::Duration time, Samples& samples);
  // Gives the answer of each process that has walkers.
  absl::StatusOr<nlohmann::json> Ask(const nlohmann::json& order);

  std::vector<Child> children_;
  size_t busy_ = 0;  // the first ones, which have walkers
};

}  // namespace moed::bench
