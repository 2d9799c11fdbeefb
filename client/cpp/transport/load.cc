#include "moed/client/cpp/transport/load.h"

#include <algorithm>
#include <list>
#include <map>
#include <set>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "moed/kernels/core/status_macros.h"

namespace moed::transport {
namespace {

// An endpoint for each address. Those that are made for a balanced one are kept in `made`.
absl::StatusOr<std::vector<Endpoint*>> Unbalanced(Servers& servers, std::list<Endpoint>& made) {
  std::vector<Endpoint*> endpoints;
  for (Endpoint* endpoint : servers.endpoints()) {
    if (!endpoint->is_balanced()) {
      endpoints.push_back(endpoint);
      continue;
    }
    const std::vector<std::string> resolved = Resolve(endpoint->address());
    if (resolved.empty()) {
      return absl::UnavailableError("cannot list the servers at " + endpoint->address());
    }
    const ClientOptions options = OptionsForMembersOf(*endpoint);
    for (const std::string& address : resolved) {
      endpoints.push_back(&made.emplace_back(address, options, /*has_peers=*/false));
    }
  }
  return endpoints;
}

using Running = std::vector<std::pair<Endpoint*, v1::GetInfoResponse>>;

// One endpoint for each server that runs, though the list may name a server in several ways.
absl::StatusOr<Running> Distinct(const std::vector<Endpoint*>& endpoints, const Terms& terms) {
  Running distinct;
  std::set<std::string> ids;
  for (Endpoint* endpoint : endpoints) {
    v1::GetInfoResponse info;
    absl::Status status = endpoint->Call(v1::GetInfoRequest(), info, terms);
    // The connection may be to a server that has since gone.
    if (WasInterrupted(status)) status = endpoint->Call(v1::GetInfoRequest(), info, terms);
    if (NeverArrived(status)) {
      const absl::Duration patience =
          std::min(endpoint->options().connect_timeout, terms.deadline - absl::Now());
      if (NobodyListens(endpoint->address(), patience)) continue;
    }
    MOED_RETURN_IF_ERROR(status);
    if (ids.insert(info.server_id()).second) distinct.emplace_back(endpoint, std::move(info));
  }
  return distinct;
}

absl::StatusOr<Running> FindRunning(Servers& servers, std::list<Endpoint>& made,
                                    const Terms& terms) {
  // Some server must answer, and this waits for one if the caller has asked for that.
  const v1::GetInfoRequest probe;
  MOED_RETURN_IF_ERROR(servers.Try(probe, Choice::kHome, terms, [&](Server& server) {
    v1::GetInfoResponse info;
    return server.endpoint.Call(probe, info, terms);
  }));
  MOED_ASSIGN_OR_RETURN(const std::vector<Endpoint*> all, Unbalanced(servers, made));
  MOED_ASSIGN_OR_RETURN(Running running, Distinct(all, terms));
  if (running.empty()) return absl::UnavailableError("no server is left at " + servers.address());
  return running;
}

absl::Status Add(const v1::LoadCounter& part, v1::LoadCounter& sum) {
  if (sum.counts().empty()) {
    sum = part;
    return absl::OkStatus();
  }
  if (part.counts_size() != sum.counts_size()) {
    return absl::FailedPreconditionError(
        absl::StrCat("load counter ", part.name(), ": has ", sum.counts_size(),
                     " experts on one server and ", part.counts_size(), " on another"));
  }
  for (int i = 0; i < part.counts_size(); ++i) sum.set_counts(i, sum.counts(i) + part.counts(i));
  sum.set_calls(sum.calls() + part.calls());
  return absl::OkStatus();
}

absl::Status Gather(const Running& running, const v1::GetLoadRequest& request,
                    v1::GetLoadResponse& response, const Terms& terms) {
  std::map<std::string, v1::LoadCounter> sums;
  absl::Status unknown_name;
  // A mismatch does not stop the loop, because `remove` is how a caller clears one.
  absl::Status added;
  for (const auto& [endpoint, info] : running) {
    v1::GetLoadResponse part;
    const absl::Status status = endpoint->Call(request, part, terms);
    if (absl::IsNotFound(status)) {
      // This server has not had a call with that counter yet.
      unknown_name = status;
      continue;
    }
    MOED_RETURN_IF_ERROR(status);
    for (const v1::LoadCounter& counter : part.counters()) {
      added.Update(Add(counter, sums[counter.name()]));
    }
  }
  MOED_RETURN_IF_ERROR(added);
  response.Clear();
  for (auto& [name, sum] : sums) *response.add_counters() = std::move(sum);
  return sums.empty() ? unknown_name : absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::map<std::string, v1::GetInfoResponse>> InfoOfEach(Servers& servers,
                                                                      const Terms& terms) {
  std::list<Endpoint> made;
  MOED_ASSIGN_OR_RETURN(Running running, FindRunning(servers, made, terms));
  std::map<std::string, v1::GetInfoResponse> infos;
  for (auto& [endpoint, info] : running) infos[endpoint->address()] = std::move(info);
  return infos;
}

absl::Status SumLoad(Servers& servers, const v1::GetLoadRequest& request,
                     v1::GetLoadResponse& response, const Terms& terms) {
  std::list<Endpoint> made;
  MOED_ASSIGN_OR_RETURN(const Running running, FindRunning(servers, made, terms));
  if (request.reset() && !request.remove()) {
    // A sum that cannot be made must fail before any of its parts is zeroed.
    v1::GetLoadRequest reading;
    reading.set_name(request.name());
    MOED_RETURN_IF_ERROR(Gather(running, reading, response, terms));
  }
  return Gather(running, request, response, terms);
}

}  // namespace moed::transport
