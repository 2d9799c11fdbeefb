#include "moed/client/cli/place_command.h"

#include <algorithm>
#include <cmath>
#include <iostream>
#include <map>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "moed/client/cli/planner.h"
#include "moed/client/cli/replace_file.h"
#include "moed/kernels/core/status_macros.h"
#include "moed/models/errors.h"

namespace moed::cli {
namespace {

// An H100 runs a batch of Qwen3-30B this many times as fast as the 16 cores of its host.
constexpr double kGpuSpeed = 20;

constexpr char kNeedsSizes[] =
    "place needs --sizes, since the servers are not the shards of one split";

using ServerInfos = std::map<std::string, v1::GetInfoResponse>;

// The servers that run one range of layers now.
struct RunningPool {
  std::vector<LayerLoad> loads;
  // As the first replica of each shard has them. They are empty if the servers differ in their
  // number of shards.
  std::vector<LayerPlacement> layers;
  std::vector<ShardRoom> rooms;
};

absl::Status CheckOneModel(const ServerInfos& servers) {
  const auto& [first_address, first] = *servers.begin();
  for (const auto& [address, info] : servers) {
    if (!info.has_model()) {
      return absl::FailedPreconditionError("the server at " + address + " has no model");
    }
    if (info.model().fingerprint() != first.model().fingerprint()) {
      return absl::FailedPreconditionError(absl::StrCat(
          "the server at ", address, " has another checkpoint than the one at ", first_address));
    }
  }
  return absl::OkStatus();
}

// A server counts only the experts that it holds, so without one of them the load would be wrong.
absl::StatusOr<LayerLoad> LoadOf(int index, const ServerInfos& servers,
                                 const v1::GetLoadResponse& counters) {
  const auto counter =
      std::ranges::find(counters.counters(), absl::StrCat("layer/", index), &v1::LoadCounter::name);
  if (counter == counters.counters().end()) {
    return absl::FailedPreconditionError(
        absl::StrCat("no server counts the load of layer ", index));
  }
  LayerLoad load = {index, 0, {counter->counts().begin(), counter->counts().end()}};
  std::vector<bool> held(load.counts.size());
  for (const auto& [address, info] : servers) {
    const auto layer = std::ranges::find(info.model().layers(), index, &v1::Layer::index);
    if (layer == info.model().layers().end()) continue;
    load.expert_bytes = std::max(load.expert_bytes, layer->expert_bytes());
    load.can_use_copies = layer->top_k() > 1;
    for (const size_t expert : layer->experts()) {
      if (expert >= held.size()) return absl::InternalError(address + " holds an unknown expert");
      held[expert] = true;
    }
  }
  const auto missing = std::find(held.begin(), held.end(), false);
  if (missing == held.end() && load.expert_bytes > 0) return load;
  return absl::FailedPreconditionError(
      absl::StrCat("no server holds expert ", missing - held.begin(), " of layer ", index,
                   ", so its load is unknown; give --server all of the pool"));
}

void DescribeShards(const ServerInfos& servers, RunningPool& pool) {
  const int shards = servers.begin()->second.model().shards();
  for (const auto& [address, info] : servers) {
    const v1::Model& model = info.model();
    if (model.shards() != shards || model.shard() < 0 || model.shard() >= shards) return;
  }
  pool.rooms.resize(shards);
  for (const LayerLoad& load : pool.loads) {
    LayerPlacement& placed = pool.layers.emplace_back(LayerPlacement{
        load.index, static_cast<int>(load.counts.size()), std::vector<std::vector<int>>(shards)});
    for (const auto& [address, info] : servers) {
      const int shard = info.model().shard();
      const auto layer = std::ranges::find(info.model().layers(), load.index, &v1::Layer::index);
      if (layer == info.model().layers().end() || !placed.shards[shard].empty()) continue;
      placed.shards[shard].assign(layer->experts().begin(), layer->experts().end());
      pool.rooms[shard].bytes += layer->experts_size() * load.expert_bytes;
      pool.rooms[shard].speed = info.device().kind() == v1::DEVICE_KIND_CUDA ? kGpuSpeed : 1;
    }
  }
}

// Room on one server is of no use to the layers of another, so each range is planned by itself.
using Ranges = std::map<std::vector<int>, ServerInfos>;

absl::StatusOr<Ranges> GroupByLayers(const ServerInfos& servers) {
  Ranges ranges;
  for (const auto& [address, info] : servers) {
    std::vector<int> indices;
    for (const v1::Layer& layer : info.model().layers()) indices.push_back(layer.index());
    ranges[indices].emplace(address, info);
  }
  for (const int index : servers.begin()->second.model().moe_layers()) {
    const auto holding = std::ranges::count_if(
        ranges, [&](const auto& range) { return std::ranges::count(range.first, index) > 0; });
    if (holding == 1) continue;
    return absl::FailedPreconditionError(
        holding == 0
            ? absl::StrCat("no server holds layer ", index, "; give --server all of the pool")
            : absl::StrCat("the servers of layer ", index, " differ in their --layers"));
  }
  return ranges;
}

absl::StatusOr<RunningPool> DescribeRange(const std::vector<int>& indices,
                                          const ServerInfos& servers,
                                          const v1::GetLoadResponse& counters) {
  RunningPool pool;
  bool has_counts = false;
  for (const int index : indices) {
    MOED_ASSIGN_OR_RETURN(pool.loads.emplace_back(), LoadOf(index, servers, counters));
    has_counts |= std::ranges::max(pool.loads.back().counts) > 0;
  }
  if (!has_counts) {
    return absl::FailedPreconditionError(absl::StrCat(
        "the servers of layer ", indices.front(),
        " have counted no choices yet; first run text like that which they will serve"));
  }
  DescribeShards(servers, pool);
  return pool;
}

absl::StatusOr<std::vector<ShardRoom>> RoomsFor(const PlaceOptions& options,
                                                const RunningPool& pool) {
  std::vector<ShardRoom> rooms = pool.rooms;
  if (options.sizes.empty() && rooms.size() < 2) {
    return absl::InvalidArgumentError(kNeedsSizes);
  }
  if (!options.sizes.empty() && options.sizes.size() != rooms.size()) {
    rooms.assign(options.sizes.size(), {});
  }
  double experts = 0;
  for (const LayerLoad& load : pool.loads) experts += load.counts.size();
  const uint64_t largest = std::ranges::max(pool.loads, {}, &LayerLoad::expert_bytes).expert_bytes;
  for (size_t shard = 0; shard < options.sizes.size(); ++shard) {
    // A share is rounded up to whole experts, so that shares which add up to 100% are enough.
    const ShardSize& size = options.sizes[shard];
    rooms[shard].bytes =
        size.bytes + std::llround(std::ceil(experts * size.percent / 100)) * largest;
  }
  if (!options.speeds.empty() && options.speeds.size() != rooms.size()) {
    return absl::InvalidArgumentError(absl::StrCat("--speeds: has ", options.speeds.size(),
                                                   " numbers, but there are ", rooms.size(),
                                                   " shards"));
  }
  for (size_t shard = 0; shard < options.speeds.size(); ++shard) {
    rooms[shard].speed = options.speeds[shard];
  }
  return rooms;
}

std::string ReportOn(const std::vector<LayerPlacement>& planned, const RunningPool& pool,
                     const std::vector<ShardRoom>& rooms) {
  const Outlook outlook = OutlookOf(planned, pool.loads, rooms);
  const Outlook by_index = OutlookOf(PlaceByIndex(planned), pool.loads, rooms);
  std::string report = "shard  speed  experts        MiB  choices  by index\n";
  int64_t copies = 0;
  for (size_t shard = 0; shard < rooms.size(); ++shard) {
    int64_t experts = 0;
    double bytes = 0;
    for (size_t layer = 0; layer < planned.size(); ++layer) {
      experts += std::ssize(planned[layer].shards[shard]);
      bytes += planned[layer].shards[shard].size() * pool.loads[layer].expert_bytes;
    }
    absl::StrAppendFormat(&report, "%5d %6g %8d %10.1f %7.1f%% %8.1f%%\n", shard,
                          rooms[shard].speed, experts, bytes / (1 << 20),
                          100 * outlook.shares[shard], 100 * by_index.shares[shard]);
    copies += experts;
  }
  for (const LayerPlacement& layer : planned) copies -= layer.num_experts;
  absl::StrAppendFormat(&report,
                        "Copies: %d\nExpected gain: the experts run %.2f times as fast as by index",
                        copies, by_index.time / outlook.time);
  if (pool.rooms.size() == rooms.size()) {
    absl::StrAppendFormat(&report, ", and %.2f times as fast as now",
                          OutlookOf(pool.layers, pool.loads, rooms).time / outlook.time);
  }
  return report + ".\n";
}

}  // namespace

absl::Status Place(const CommandLine& line) {
  const Client client(line.server, line.client);
  MOED_ASSIGN_OR_RETURN(const ServerInfos servers, client.GetInfoOfEach());
  MOED_RETURN_IF_ERROR(CheckOneModel(servers));
  MOED_ASSIGN_OR_RETURN(const Ranges ranges, GroupByLayers(servers));
  MOED_ASSIGN_OR_RETURN(const v1::GetLoadResponse counters, client.GetLoad());
  ExpertPlacement placement = {servers.begin()->second.model().fingerprint()};
  std::string report;
  for (const auto& [indices, holders] : ranges) {
    MOED_ASSIGN_OR_RETURN(const RunningPool pool, DescribeRange(indices, holders, counters));
    MOED_ASSIGN_OR_RETURN(const std::vector<ShardRoom> rooms, RoomsFor(line.place, pool));
    if (!placement.layers.empty() && placement.layers.front().shards.size() != rooms.size()) {
      return absl::InvalidArgumentError(kNeedsSizes);
    }
    MOED_ASSIGN_OR_RETURN(const std::vector<LayerPlacement> planned,
                          internal::Within("--sizes", PlanPlacement(pool.loads, rooms)));
    placement.layers.insert(placement.layers.end(), planned.begin(), planned.end());
    absl::StrAppend(&report, "Layers ", indices.front(), "-", indices.back(), "\n",
                    ReportOn(planned, pool, rooms));
  }
  MOED_RETURN_IF_ERROR(ReplaceFile(line.out, {placement.ToJson()}));
  (IsStandardOutput(line.out) ? std::cerr : std::cout) << report;
  return absl::OkStatus();
}

}  // namespace moed::cli
