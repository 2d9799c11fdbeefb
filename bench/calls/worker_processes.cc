#include "moed/bench/calls/worker_processes.h"

#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <cstdlib>
#include <thread>

#include "moed/bench/calls/walker.h"
#include "moed/kernels/core/status_macros.h"
#include "nlohmann/json.hpp"

namespace moed::bench {
namespace {

using nlohmann::json;

// Orders and answers are lines of JSON. A failure to send shows when the answer is read.
void SendLine(std::FILE* socket, const json& message) {
  const std::string line = message.dump(-1, ' ', false, json::error_handler_t::replace) + "\n";
  send(fileno(socket), line.data(), line.size(), MSG_NOSIGNAL);
}

// Not an object when the other process has gone.
json ReceiveLine(std::FILE* socket) {
  char* line = nullptr;
  size_t room = 0;
  const ssize_t size = std::max<ssize_t>(getline(&line, &room, socket), 0);
  json message = json::parse(line, line + size, nullptr, /*allow_exceptions=*/false);
  std::free(line);
  return message;
}

// One process's share of the walkers.
class Team {
 public:
  Team(int index, const ClientOptions& client, const EchoServer& echo)
      : index_(index), client_(client), echo_(echo) {}

  [[noreturn]] void Serve(std::FILE* socket) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    for (json order = ReceiveLine(socket); order.is_object(); order = ReceiveLine(socket)) {
      json answer;
      const absl::Status status = Obey(order, answer);
      answer["code"] = status.raw_code();
      answer["message"] = std::string(status.message());
      SendLine(socket, answer);
    }
    _exit(0);
  }

 private:
  absl::Status Obey(const json& order, json& answer) {
    const std::string command = order["command"];
    if (command == "connect") return Connect(order);
    if (command == "finish") {
      answer["bytes"] = walkers_.front()->BytesMoved();
      for (const auto& walker : walkers_) MOED_RETURN_IF_ERROR(walker->CheckAnswer());
      Disconnect();
      return absl::OkStatus();
    }
    Samples samples;
    MOED_RETURN_IF_ERROR(Measure(command == "walk" ? walks_ : echoes_, /*rate=*/0,
                                 absl::Seconds(order["seconds"].get<double>()), samples));
    answer = {{"microseconds", samples.microseconds}, {"seconds", samples.seconds}};
    return absl::OkStatus();
  }

  absl::Status Connect(const json& order) {
    Disconnect();
    const std::string address = order["address"];
    const int workers = order["workers"];
    ClientOptions options = client_;
    // Each process would take itself to be the only one that spins.
    if (workers > 1) options.spin = options.spin.value_or(absl::ZeroDuration());
    MOED_ASSIGN_OR_RETURN(const v1::GetInfoResponse info, Client(address, options).GetInfo());
    for (int seed = index_; seed < workers; seed += order["processes"].get<int>()) {
      Walker& walker = *walkers_.emplace_back(
          std::make_unique<Walker>(Client(address, options), info.model(), /*tokens=*/1, seed));
      MOED_RETURN_IF_ERROR(walks_.emplace_back([&walker] { return walker.Run(); })());
      echoes_.push_back(echo_.Connect(order["unix_socket"], Rpc::kStream, walker.Trips()));
    }
    return absl::OkStatus();
  }

  void Disconnect() {
    walks_.clear();
    echoes_.clear();
    walkers_.clear();
  }

  const int index_;
  const ClientOptions& client_;
  const EchoServer& echo_;
  std::vector<std::unique_ptr<Walker>> walkers_;
  std::vector<Step> walks_;
  std::vector<Step> echoes_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<WorkerProcesses>> WorkerProcesses::Start(const ClientOptions& client,
                                                                        const EchoServer& echo) {
  constexpr int kMostProcesses = 16;
  const int count =
      std::clamp(static_cast<int>(std::thread::hardware_concurrency()) / 2, 1, kMostProcesses);
  auto processes = std::make_unique<WorkerProcesses>();
  for (int index = 0; index < count; ++index) {
    int ends[2];
    const pid_t child = socketpair(AF_UNIX, SOCK_STREAM, 0, ends) == 0 ? fork() : -1;
    if (child < 0) return absl::ErrnoToStatus(errno, "cannot start the workers");
    if (child == 0) Team(index, client, echo).Serve(fdopen(ends[1], "r"));
    close(ends[1]);
    processes->children_.push_back({child, fdopen(ends[0], "r")});
  }
  return processes;
}

WorkerProcesses::~WorkerProcesses() {
  for (const Child& child : children_) {
    kill(child.id, SIGKILL);
    waitpid(child.id, nullptr, 0);
    std::fclose(child.socket);
  }
}

absl::Status WorkerProcesses::Connect(const std::string& address, bool unix_socket, int workers) {
  busy_ = std::min<size_t>(children_.size(), workers);
  return Ask({{"command", "connect"},
              {"address", address},
              {"unix_socket", unix_socket},
              {"workers", workers},
              {"processes", busy_}})
      .status();
}

absl::Status WorkerProcesses::Walk(absl::Duration time, Samples& samples) {
  return Time("walk", time, samples);
}

absl::Status WorkerProcesses::Echo(absl::Duration time, Samples& samples) {
  return Time("echo", time, samples);
}

absl::StatusOr<size_t> WorkerProcesses::Finish() {
  MOED_ASSIGN_OR_RETURN(const json answers, Ask({{"command", "finish"}}));
  return answers.front()["bytes"].get<size_t>();
}

absl::Status WorkerProcesses::Time(const char* command, absl::Duration time, Samples& samples) {
  MOED_ASSIGN_OR_RETURN(const json answers,
                        Ask({{"command", command}, {"seconds", absl::ToDoubleSeconds(time)}}));
  double longest = 0;
  for (const json& answer : answers) {
    for (const json& microseconds : answer["microseconds"]) {
      samples.microseconds.push_back(microseconds);
    }
    longest = std::max(longest, answer["seconds"].get<double>());
  }
  samples.seconds += longest;
  return absl::OkStatus();
}

absl::StatusOr<json> WorkerProcesses::Ask(const json& order) {
  for (size_t i = 0; i < busy_; ++i) SendLine(children_[i].socket, order);
  json answers;
  for (size_t i = 0; i < busy_; ++i) answers.push_back(ReceiveLine(children_[i].socket));
  for (const json& answer : answers) {
    if (!answer.is_object()) return absl::InternalError("a process of workers has ended");
    MOED_RETURN_IF_ERROR(
        absl::Status(answer["code"].get<absl::StatusCode>(), answer["message"].get<std::string>()));
  }
  return answers;
}

}  // namespace moed::bench
