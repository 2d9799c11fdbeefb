#include "moed/bench/calls/bench.h"

#include <algorithm>
#include <cstdio>
#include <optional>
#include <set>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_split.h"
#include "moed/bench/calls/pcie.h"
#include "moed/bench/calls/walker.h"
#include "moed/bench/calls/worker_processes.h"
#include "moed/bench/calls/workloads.h"
#include "moed/client/cpp/transport/address.h"
#include "moed/kernels/core/status_macros.h"
#include "nlohmann/json.hpp"

namespace moed::bench {
namespace {

// A case and its echo take turns, so that a busy moment on the machine hits both.
constexpr int kRounds = 4;

struct Case {
  std::string name;
  Recipe recipe;
  int clients = 1;
  bool open_loop = false;
};

// Whether a worker can call all of the server's layers with only its tokens.
bool RunsWholeLayers(const v1::Model& model) {
  return model.layers_size() > 0 && model.shards() <= 1 &&
         std::ranges::none_of(model.layers(), &v1::Layer::needs_choices);
}

std::vector<Case> CasesFor(bool unix_socket, const v1::Model& model) {
  using enum Work;
  using enum Rpc;
  using enum Place;
  const std::string host = unix_socket ? "layer/copied" : "layer/striped";
  std::vector<Case> cases = {
      {"empty/stream", {kNothing, kStream}},
      {"empty/stream/clients:64", {kNothing, kStream}, 64},
      {"route/unary/T:16", {kRoute, kUnary, kInline, 16}},
      {"route/stream/T:16", {kRoute, kStream, kInline, 16}},
      {"route/unary/T:16/clients:64", {kRoute, kUnary, kInline, 16}, 64},
      {"route/stream/T:16/clients:64", {kRoute, kStream, kInline, 16}, 64},
      {"route/unary/T:16/open", {kRoute, kUnary, kInline, 16}, 16, true},
      {"route/stream/T:16/open", {kRoute, kStream, kInline, 16}, 16, true},
      {"dispatch/buffers/T:128", {kDispatch, kStream, kBuffers, 128}},
      {"layer/shared/T:128", {kLayer, kStream, kShared, 128}},
      {"layer/shared/T:128/pipelined", {kLayer, kPipelined, kShared, 128}},
      {"layer/shared/T:4096", {kLayer, kStream, kShared, 4096}},
      {"layer/inline/T:128", {kLayer, kUnary, kInline, 128}},
      {"layer/inline/T:1280", {kLayer, kUnary, kInline, 1280}},
      {host + "/T:128", {kLayer, kUnary, kHost, 128}},
      {host + "/T:4096", {kLayer, kUnary, kHost, 4096}},
  };
  if (!unix_socket)
    cases.push_back({"layer/rows-sent/T:4096", {kLayer, kUnary, kHostWithRows, 4096}});
  if (!RunsWholeLayers(model)) return cases;
  for (const int tokens : {1, 16}) {
    cases.push_back({absl::StrCat("forward/T:", tokens), {kForward, kStream, kInline, tokens}});
  }
  for (const int workers : {1, 16, 64}) {
    cases.push_back(
        {absl::StrCat("walk/workers:", workers), {kWalk, kStream, kInline, 1}, workers});
  }
  return cases;
}

bool Matches(const std::string& name, const std::string& filter) {
  const std::vector<std::string> parts = absl::StrSplit(filter, ',', absl::SkipEmpty());
  return parts.empty() || std::ranges::any_of(parts, [&](const std::string& part) {
           return absl::StrContains(name + "$", part);
         });
}

struct Result {
  std::string name;
  const char* socket = "";
  size_t bytes_per_call = 0;
  Samples calls;
  Samples echoes;
  std::optional<double> pinned_gb_per_s;
  std::optional<double> device_us;
  std::optional<double> tokens_per_s;
  double calls_per_batch = 0;  // with tokens_per_s

  double GbPerSecond() const { return bytes_per_call * calls.PerSecond() / 1e9; }
};

nlohmann::ordered_json Json(Result& result) {
  nlohmann::ordered_json object = {{"name", result.name},
                                   {"socket", result.socket},
                                   {"calls", result.calls.microseconds.size()},
                                   {"p50_us", result.calls.Percentile(50)},
                                   {"p99_us", result.calls.Percentile(99)},
                                   {"calls_per_s", result.calls.PerSecond()},
                                   {"gb_per_s", result.GbPerSecond()},
                                   {"echo_p50_us", result.echoes.Percentile(50)},
                                   {"echo_p99_us", result.echoes.Percentile(99)},
                                   {"echo_calls_per_s", result.echoes.PerSecond()}};
  if (result.pinned_gb_per_s.has_value()) object["pinned_gb_per_s"] = *result.pinned_gb_per_s;
  if (result.device_us.has_value()) object["device_p50_us"] = *result.device_us;
  if (result.tokens_per_s.has_value()) {
    object["tokens_per_s"] = *result.tokens_per_s;
    object["calls_per_batch"] = result.calls_per_batch;
  }
  return object;
}

void PrintHeading(const std::string& address, const v1::GetInfoResponse& info,
                  std::optional<double> pinned_gb_per_s) {
  absl::PrintF("moed %s at %s, on %s (%s)\n", info.version(), address, info.device().name(),
               info.device().description());
  if (pinned_gb_per_s.has_value())
    absl::PrintF("pinned PCIe copies: %.1f GB/s\n", *pinned_gb_per_s);
  absl::PrintF("%-34s %10s %10s %9s %7s | %10s %10s %9s\n", "case", "p50 us", "p99 us", "calls/s",
               "GB/s", "echo p50", "p99", "calls/s");
}

void PrintRow(Result& result) {
  absl::PrintF("%-34s %10.1f %10.1f %9.1f %7.2f | %10.1f %10.1f %9.1f", result.name,
               result.calls.Percentile(50), result.calls.Percentile(99), result.calls.PerSecond(),
               result.GbPerSecond(), result.echoes.Percentile(50), result.echoes.Percentile(99),
               result.echoes.PerSecond());
  if (result.device_us.has_value()) absl::PrintF(" | %.1f us on the device", *result.device_us);
  if (result.tokens_per_s.has_value()) {
    absl::PrintF(" | %.1f tokens/s, %.1f calls in a batch", *result.tokens_per_s,
                 result.calls_per_batch);
  }
  absl::PrintF("\n");
  std::fflush(stdout);
}

class Bench {
 public:
  Bench(const ClientOptions& client, const Options& options, const EchoServer& echo,
        WorkerProcesses& workers)
      : client_(client), options_(options), echo_(echo), workers_(workers) {}

  absl::Status RunOn(const std::string& address) {
    const bool unix_socket = transport::IsUnixSocket(transport::SplitAddresses(address).front());
    const char* socket = unix_socket ? "unix" : "tcp";
    if (!sockets_.insert(socket).second) {
      return absl::InvalidArgumentError(
          "--server: bench takes at most one HOST:PORT and one unix:PATH");
    }
    MOED_ASSIGN_OR_RETURN(const v1::GetInfoResponse info, Client(address, client_).GetInfo());
    if (info.device().kind() == v1::DEVICE_KIND_CUDA && sockets_.size() == 1) {
      const absl::StatusOr<double> measured = PinnedBandwidth(info.device().uuid());
      if (measured.ok()) pinned_gb_per_s_ = *measured;
    }
    if (!options_.json) PrintHeading(address, info, pinned_gb_per_s_);
    for (const Case& each : CasesFor(unix_socket, info.model())) {
      Result result = {sockets_.size() > 1 ? absl::StrCat(each.name, "/", socket) : each.name,
                       socket};
      if (!Matches(each.name, options_.filter) && !Matches(result.name, options_.filter)) {
        continue;
      }
      if (each.recipe.place == Place::kShared) result.pinned_gb_per_s = pinned_gb_per_s_;
      MOED_RETURN_IF_ERROR(
          Report(RunCase(each, {address, unix_socket, info.model()}, result), result));
    }
    return absl::OkStatus();
  }

  absl::Status Finish() const {
    if (objects_.empty()) {
      return absl::InvalidArgumentError("--filter: no case that could run has it in its name");
    }
    if (options_.json) absl::PrintF("%s\n", objects_.dump(2));
    return absl::OkStatus();
  }

 private:
  struct Target {
    const std::string& address;
    bool unix_socket;
    const v1::Model& model;
  };

  absl::Status Report(const absl::Status& status, Result& result) {
    // The server allows no shared memory on this socket, or has lower limits than the case needs.
    if (absl::IsPermissionDenied(status) || absl::IsResourceExhausted(status)) {
      absl::FPrintF(stderr, "moectl: skipped %s: %s\n", result.name, status.message());
      return absl::OkStatus();
    }
    if (!status.ok()) return {status.code(), absl::StrCat(result.name, ": ", status.message())};
    objects_.push_back(Json(result));
    if (!options_.json) PrintRow(result);
    return absl::OkStatus();
  }

  absl::StatusOr<std::unique_ptr<Workload>> MakeWorkload(const Recipe& recipe,
                                                         const Target& target) const {
    if (recipe.work != Work::kForward) return Workload::Make(recipe, target.address, client_);
    return std::make_unique<Walker>(Client(target.address, client_), target.model, recipe.tokens,
                                    /*seed=*/0);
  }

  absl::Status RunCase(const Case& chosen, const Target& target, Result& result) const {
    if (chosen.recipe.work == Work::kWalk) return RunWalk(chosen.clients, target, result);
    std::vector<std::unique_ptr<Workload>> workloads(chosen.clients);
    std::vector<Step> calls;
    std::vector<Step> echoes;
    for (std::unique_ptr<Workload>& workload : workloads) {
      MOED_ASSIGN_OR_RETURN(workload, MakeWorkload(chosen.recipe, target));
      MOED_RETURN_IF_ERROR(calls.emplace_back([&workload] { return workload->Run(); })());
      echoes.push_back(echo_.Connect(target.unix_socket, chosen.recipe.rpc, workload->Trips()));
      MOED_RETURN_IF_ERROR(echoes.back()());
    }
    MOED_RETURN_IF_ERROR(MeasureInTurns(calls, echoes, chosen.open_loop, result));
    if (chosen.recipe.work == Work::kForward) {
      MOED_ASSIGN_OR_RETURN(
          result.device_us,
          static_cast<Walker&>(*workloads.front()).DeviceMicroseconds(options_.time / kRounds));
    }
    result.bytes_per_call = workloads.front()->BytesMoved();
    for (const auto& workload : workloads) MOED_RETURN_IF_ERROR(workload->CheckAnswer());
    return absl::OkStatus();
  }

  absl::Status MeasureInTurns(const std::vector<Step>& calls, const std::vector<Step>& echoes,
                              bool open_loop, Result& result) const {
    const absl::Duration turn = options_.time / kRounds;
    const int rate = open_loop ? options_.rate : 0;
    Samples warm_up;
    MOED_RETURN_IF_ERROR(Measure(calls, rate, turn / 2, warm_up));
    // When one step takes longer than a turn, the case gets fewer turns.
    const double budget = absl::ToDoubleSeconds(options_.time);
    for (int round = 0; round < kRounds; ++round) {
      if (result.calls.seconds < 2 * budget) {
        MOED_RETURN_IF_ERROR(Measure(calls, rate, turn, result.calls));
      }
      if (result.echoes.seconds < 2 * budget) {
        MOED_RETURN_IF_ERROR(Measure(echoes, rate, turn, result.echoes));
      }
    }
    return absl::OkStatus();
  }

  // In one stretch, after two tokens in which the scattered workers can find each other.
  absl::Status RunWalk(int workers, const Target& target, Result& result) const {
    MOED_RETURN_IF_ERROR(workers_.Connect(target.address, target.unix_socket, workers));
    const Client client(target.address, client_);
    Samples warm_up;
    const int layers = target.model.layers_size();
    while (std::ssize(warm_up.microseconds) < int64_t{2} * workers * layers) {
      MOED_RETURN_IF_ERROR(workers_.Walk(options_.time / kRounds, warm_up));
    }
    MOED_ASSIGN_OR_RETURN(const v1::GetInfoResponse before, client.GetInfo());
    MOED_RETURN_IF_ERROR(workers_.Walk(options_.time, result.calls));
    MOED_ASSIGN_OR_RETURN(const v1::GetInfoResponse after, client.GetInfo());
    result.tokens_per_s = result.calls.PerSecond() / layers;
    result.calls_per_batch =
        static_cast<double>(after.merging().calls() - before.merging().calls()) /
        static_cast<double>(after.merging().batches() - before.merging().batches());
    MOED_RETURN_IF_ERROR(workers_.Echo(options_.time / kRounds, result.echoes));
    MOED_ASSIGN_OR_RETURN(result.bytes_per_call, workers_.Finish());
    return absl::OkStatus();
  }

  const ClientOptions& client_;
  const Options& options_;
  const EchoServer& echo_;
  WorkerProcesses& workers_;
  std::set<std::string> sockets_;
  std::optional<double> pinned_gb_per_s_;
  nlohmann::ordered_json objects_;
};

}  // namespace

absl::Status Run(const std::string& addresses, const ClientOptions& client,
                 const Options& options) {
  MOED_ASSIGN_OR_RETURN(const std::unique_ptr<EchoServer> echo, EchoServer::Start());
  MOED_ASSIGN_OR_RETURN(const std::unique_ptr<WorkerProcesses> workers,
                        WorkerProcesses::Start(client, *echo));
  Bench bench(client, options, *echo, *workers);
  for (const absl::string_view address : absl::StrSplit(addresses, ',')) {
    MOED_RETURN_IF_ERROR(bench.RunOn(std::string(address)));
  }
  return bench.Finish();
}

}  // namespace moed::bench
