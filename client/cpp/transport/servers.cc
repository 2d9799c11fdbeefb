#include "moed/client/cpp/transport/servers.h"

#include <algorithm>
#include <random>
#include <utility>

#include "absl/strings/cord.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "google/protobuf/empty.pb.h"
#include "moed/client/cpp/transport/forks.h"
#include "moed/kernels/core/status_macros.h"

namespace moed::transport {
namespace {

constexpr char kUnsafeToRepeat[] = "moed/unsafe-to-repeat";  // a payload that marks a status
constexpr size_t kMaxTaskThreads = 256;
constexpr int kRetries = 2;  // of an interrupted call, on each server
constexpr absl::Duration kReconnectInterval = absl::Milliseconds(50);

absl::Status GoneWithServer(const absl::Status& cause) {
  return absl::NotFoundError(absl::StrCat("handle: its server is gone: ", cause.message()));
}

bool MayRepeat(const Message& request, Endpoint& interrupted, const Terms& terms) {
  const Repeatable repeatable = RepeatabilityOf(request);
  if (repeatable != Repeatable::kIfServerIsGone) return repeatable == Repeatable::kAlways;
  return absl::IsUnavailable(interrupted.CheckHealth(terms));
}

// With wait_for_server, until a server is there.
absl::Status KeepTrying(const std::vector<Server*>& candidates, const Message& request,
                        const Terms& terms, absl::FunctionRef<absl::Status(Server&)> attempt) {
  while (true) {
    absl::Status status = TryEach(candidates, request, terms, attempt);
    if (!terms.wait_for_server || !absl::IsUnavailable(status) || !HandleIn(request).empty() ||
        status.GetPayload(kUnsafeToRepeat).has_value()) {
      return status;
    }
    MOED_RETURN_IF_ERROR(PauseAfter(status, kReconnectInterval, terms));
  }
}

}  // namespace

absl::Status TryEach(const std::vector<Server*>& candidates, const Message& request,
                     const Terms& terms, absl::FunctionRef<absl::Status(Server&)> attempt) {
  for (int round = 0;; ++round) {
    absl::Status status;
    bool interrupted = false;
    for (Server* server : candidates) {
      status = attempt(*server);
      if (absl::IsAborted(status)) status = attempt(*server);  // its staging was stale
      if (WasInterrupted(status)) {
        if (!MayRepeat(request, server->endpoint, terms)) {
          status.SetPayload(kUnsafeToRepeat, absl::Cord());
          return status;
        }
        interrupted = true;
      } else if (!NeverArrived(status)) {
        // Another client's buffer may be on any of the servers.
        if (!absl::IsNotFound(status) || HandleIn(request).empty()) return status;
      }
    }
    if (!interrupted || round == kRetries) return status;
  }
}

absl::Status PauseAfter(const absl::Status& failure, absl::Duration pause, const Terms& terms) {
  absl::SleepFor(std::min(pause, terms.deadline - absl::Now()));
  if (absl::Now() < terms.deadline) return absl::OkStatus();
  return absl::DeadlineExceededError(absl::StrCat(
      "no answer within ", absl::FormatDuration(terms.timeout), ": ", failure.message()));
}

Servers::Servers(std::string address, const ClientOptions& options)
    : address_(std::move(address)), timeout_(options.timeout), task_pool_(kMaxTaskThreads) {
  const std::vector<std::string> addresses = SplitAddresses(address_);
  for (const std::string& each : addresses) {
    servers_.push_back(std::make_shared<Server>(each, options, addresses.size() > 1, task_pool_));
  }
  home_ = servers_.front().get();
  survey_ = std::make_unique<Survey>(servers_, task_pool_);
  // Start at a random server. Otherwise clients that make one call each would all pick the first.
  if (servers_.size() > 1) turn_ = std::random_device()();
}

std::shared_ptr<Servers> Servers::Make(std::string address, const ClientOptions& options) {
  return {new Servers(std::move(address), options), [](const Servers* servers) {
            if (!IsForkedChild()) delete servers;
          }};
}

Terms Servers::TermsFor(const CallOptions& options) const {
  Terms terms = TermsWithin(options.timeout.value_or(timeout_), options.stop);
  terms.request_id = options.request_id;
  terms.wait_for_server = options.wait_for_server;
  return terms;
}

absl::Status Servers::Try(const Message& request, Choice choice, const Terms& terms,
                          absl::FunctionRef<absl::Status(Server&)> attempt, Server* preferred) {
  MOED_RETURN_IF_ERROR(CheckNotForked());
  const std::string handle = servers_.size() > 1 ? HandleIn(request) : "";
  const bool moves_home = choice == Choice::kHome && handle.empty() && preferred == nullptr;
  // A client's buffers should stay on one server, so a home that has timed out is checked again
  // before another takes its place.
  if (Server& home = *home_; moves_home && home.endpoint.is_down() && HoldsBuffers(home)) {
    home.endpoint.Recheck();
  }
  const std::vector<Server*> candidates =
      Candidates(handle, choice, preferred != nullptr ? preferred : home_.load());
  const absl::Status status = KeepTrying(candidates, request, terms, [&](Server& server) {
    absl::Status answer = attempt(server);
    if (answer.ok() && moves_home) home_ = &server;
    return answer;
  });
  return absl::IsUnavailable(status) ? Explain(request, status, terms) : status;
}

absl::Status Servers::Explain(const Message& request, const absl::Status& failure,
                              const Terms& terms) {
  const std::string handle = HandleIn(request);
  if (handle.empty()) return failure;
  if (NeverArrived(failure)) return GoneWithServer(failure);
  for (Server* server : Candidates(handle, Choice::kHome, home_)) {
    const absl::Status found = Touch(server->endpoint, handle, terms);
    if (!absl::IsNotFound(found) && !NeverArrived(found)) return failure;
  }
  return GoneWithServer(failure);
}

absl::Status Servers::CheckHealth(const Terms& terms) {
  MOED_RETURN_IF_ERROR(CheckNotForked());
  for (const std::shared_ptr<Server>& each : servers_) {
    MOED_RETURN_IF_ERROR(
        KeepTrying({each.get()}, google::protobuf::Empty(), terms,
                   [&](Server& server) { return server.endpoint.CheckHealth(terms); }));
  }
  return absl::OkStatus();
}

std::vector<Endpoint*> Servers::endpoints() const {
  std::vector<Endpoint*> endpoints;
  endpoints.reserve(servers_.size());
  for (const std::shared_ptr<Server>& server : servers_) endpoints.push_back(&server->endpoint);
  return endpoints;
}

bool Servers::HoldsBuffers(const Server& server) {
  const std::lock_guard lock(mutex_);
  return std::ranges::any_of(holders_, [&](const auto& held) { return held.second == &server; });
}

void Servers::Remember(const std::string& handle, Server& holder) {
  const std::lock_guard lock(mutex_);
  holders_[handle] = &holder;
}

void Servers::Forget(const std::string& handle) {
  const std::lock_guard lock(mutex_);
  holders_.erase(handle);
}

// In the order to try them, those that are down last.
std::vector<Server*> Servers::Candidates(const std::string& handle, Choice choice, Server* first) {
  if (servers_.size() == 1) return {first};
  if (!handle.empty()) {
    const std::lock_guard lock(mutex_);
    if (const auto known = holders_.find(handle); known != holders_.end()) return {known->second};
  }
  std::vector<Server*> up;
  std::vector<Server*> down;
  for (const std::shared_ptr<Server>& server : servers_) {
    (server->endpoint.is_down() ? down : up).push_back(server.get());
  }
  if (up.size() > 1) {
    const bool in_turn = choice == Choice::kNextInTurn && handle.empty();
    std::ranges::rotate(up,
                        in_turn ? up.begin() + turn_++ % up.size() : std::ranges::find(up, first));
  }
  up.insert(up.end(), down.begin(), down.end());
  return up;
}

}  // namespace moed::transport
