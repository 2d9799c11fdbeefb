#include "moed/client/cpp/transport/layer_map.h"

#include <algorithm>
#include <random>
#include <tuple>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "moed/kernels/core/limits.h"
#include "moed/kernels/core/status_macros.h"

namespace moed::transport {
namespace {

using Members = std::span<const Member* const>;

absl::Status Mismatch(const Server& server, const std::string& found, const std::string& others) {
  return absl::FailedPreconditionError(
      absl::StrCat("fingerprint: the server at ", server.endpoint.address(),
                   " has another checkpoint, ", found, "; ", others));
}

absl::Status CheckOneCheckpoint(Members loaded, const std::string& fingerprint) {
  const Member& first = *loaded.front();
  for (const Member* member : loaded) {
    const std::string& found = member->model->fingerprint();
    if (!fingerprint.empty() && found != fingerprint) {
      return OtherCheckpoint(*member->server, found, fingerprint);
    }
    if (found == first.model->fingerprint()) continue;
    return Mismatch(*member->server, found,
                    absl::StrCat("the one at ", first.server->endpoint.address(), " has ",
                                 first.model->fingerprint()));
  }
  return absl::OkStatus();
}

void AddReplica(const Member& member, const v1::Layer& layer, std::vector<LayerPart>& parts) {
  const v1::Model& model = *member.model;
  LayerPart part = {.adds_shared = true};
  if (model.shards() > 1) {
    part = {model.shard(),
            model.shards(),
            {layer.experts().begin(), layer.experts().end()},
            layer.adds_shared()};
  }
  auto same = std::ranges::find_if(parts, [&](const LayerPart& other) {
    return std::tie(other.shard, other.shards, other.experts) ==
           std::tie(part.shard, part.shards, part.experts);
  });
  if (same == parts.end()) same = parts.insert(same, std::move(part));
  same->replicas.push_back({member.server, model.holding()});
}

// What the parts lack, or "".
std::string FindHolders(int num_experts, LayerMap& map) {
  map.holders.resize(std::clamp(num_experts, 0, kMaxExperts));
  for (size_t position = 0; position < map.parts.size(); ++position) {
    for (const size_t expert : map.parts[position].experts) {
      if (expert < map.holders.size()) map.holders[expert].push_back(static_cast<int>(position));
    }
  }
  const auto gap = std::ranges::find(map.holders, std::vector<int>());
  if (gap != map.holders.end()) return absl::StrCat("its expert ", gap - map.holders.begin());
  return map.parts.front().adds_shared ? "" : "what is not routed";
}

std::string WhyItLacks(const std::vector<LayerPart>& parts) {
  constexpr size_t kMostNamed = 8;
  std::vector<std::string> missing;
  const int shards = parts.front().shards;
  for (int shard = 0; shard < shards && missing.size() < kMostNamed; ++shard) {
    const auto is_it = [&](const auto& part) {
      return part.shard == shard && part.shards == shards;
    };
    if (std::ranges::none_of(parts, is_it)) missing.push_back(LayerPart{shard, shards}.Name());
  }
  if (missing.empty()) return "the shards must all have the same --placement";
  return absl::StrCat(absl::StrJoin(missing, " and "), missing.size() > 1 ? " are" : " is",
                      " missing");
}

}  // namespace

std::string LayerPart::Name() const { return absl::StrCat("shard ", shard, "/", shards); }

absl::Status OtherCheckpoint(const Server& server, const std::string& found,
                             const std::string& expected) {
  return Mismatch(server, found, "this client's earlier answers came from " + expected);
}

absl::StatusOr<SharedMap> MapLayer(Members members, int layer, const std::string& fingerprint,
                                   absl::StatusCode code_if_missing) {
  std::vector<const Member*> loaded;
  absl::Status failure;
  for (const Member* member : members) {
    failure.Update(member->failure);
    if (member->model == nullptr) continue;
    // One that is loading must not take work from servers that could do it now.
    if (member->model->loaded()) {
      loaded.push_back(member);
    } else {
      failure.Update(absl::UnavailableError(
          absl::StrCat("the weights are still loading at ", member->server->endpoint.address())));
    }
  }
  if (loaded.empty()) return failure.ok() ? absl::StatusOr<SharedMap>(nullptr) : failure;
  MOED_RETURN_IF_ERROR(CheckOneCheckpoint(loaded, fingerprint));
  if (std::ranges::count(loaded.front()->model->moe_layers(), layer) == 0) return nullptr;
  const auto missing = [&](const std::string& what) {
    const std::string message = absl::StrCat("layer: is ", layer, ", but no server holds ", what);
    if (failure.ok()) return absl::Status(code_if_missing, message);
    return absl::Status(failure.code(), absl::StrCat(message, "; ", failure.message()));
  };

  auto map = std::make_shared<LayerMap>();
  int num_experts = 0;
  for (const Member* member : loaded) {
    const auto held = std::ranges::find(member->model->layers(), layer, &v1::Layer::index);
    if (held == member->model->layers().end()) continue;
    AddReplica(*member, *held, map->parts);
    num_experts = held->num_experts();
    map->hidden_size = held->hidden_size();
    map->has_shared_expert = held->shared_inner_size() > 0;
  }
  if (map->parts.empty()) return missing("it: their --layers leave it out");
  map->fingerprint = loaded.front()->model->fingerprint();
  // Otherwise clients that make one call each would all pick the first replica.
  map->turn = std::random_device()();
  std::ranges::sort(map->parts, {}, [](const LayerPart& part) {
    return std::tie(part.shard, part.shards, part.experts);
  });
  if (map->parts.front().shards == 1) {
    map->parts.resize(1);  // a whole server saves the gate's round trip
    return map;
  }
  const std::string lack = FindHolders(num_experts, *map);
  if (!lack.empty()) return missing(absl::StrCat(lack, ": ", WhyItLacks(map->parts)));
  // A placement may give the first shard all of a layer, and the others none of it.
  const auto is_idle = [](const LayerPart& part) { return part.experts.empty(); };
  if (std::all_of(map->parts.begin() + 1, map->parts.end(), is_idle)) map->parts.resize(1);
  return map;
}

}  // namespace moed::transport
