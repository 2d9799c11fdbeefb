#include "moed/client/cli/planner.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <optional>
#include <queue>
#include <utility>

#include "absl/strings/str_cat.h"

namespace moed::cli {
namespace {

// Copies also absorb drifts in the load, which is worth this much time on the counted one.
constexpr double kCopiesMayCost = 1.01;

// Each expert's share of its layer's choices.
std::vector<double> SharesOf(const LayerLoad& load) {
  const double total = std::accumulate(load.counts.begin(), load.counts.end(), 0.0);
  std::vector<double> shares;
  shares.reserve(load.counts.size());
  for (const int64_t count : load.counts) {
    shares.push_back(total > 0 ? count / total : 1.0 / load.counts.size());
  }
  return shares;
}

struct Expert {
  double share_of_copy() const { return share / copies; }

  int layer;  // its position
  int id;
  double share;
  int copies = 1;
};

// The experts of one layer on one shard.
struct Shelf {
  bool Holds(const Expert* expert) const { return std::ranges::count(experts, expert) > 0; }

  std::vector<const Expert*> experts;
  double share = 0;
};

class Packing {
 public:
  Packing(std::span<const LayerLoad> loads, std::span<const ShardRoom> rooms)
      : loads_(loads), rooms_(rooms), shelves_(loads.size(), std::vector<Shelf>(rooms.size())) {
    for (int layer = 0; layer < std::ssize(loads); ++layer) {
      int id = 0;
      for (const double share : SharesOf(loads[layer])) experts_.push_back({layer, id++, share});
    }
    for (const ShardRoom& room : rooms) {
      free_.push_back(room.bytes);
      total_speed_ += room.speed;
    }
  }

  // Gives each spare place to the expert whose copies are the busiest.
  void AddCopies() {
    const uint64_t largest = std::ranges::max(loads_, {}, &LayerLoad::expert_bytes).expert_bytes;
    double spare = -static_cast<double>(experts_.size());
    for (const ShardRoom& room : rooms_)
      spare += std::floor(static_cast<double>(room.bytes) / largest);
    const auto is_idler = [](const Expert* a, const Expert* b) {
      return a->share_of_copy() < b->share_of_copy();
    };
    std::priority_queue<Expert*, std::vector<Expert*>, decltype(is_idler)> busiest;
    for (Expert& expert : experts_) {
      if (loads_[expert.layer].can_use_copies) busiest.push(&expert);
    }
    while (spare >= 1 && !busiest.empty()) {
      Expert* expert = busiest.top();
      busiest.pop();
      if (expert->copies == std::ssize(rooms_) || expert->share == 0) continue;
      ++expert->copies;
      --spare;
      busiest.push(expert);
    }
  }

  // None if the experts do not fit.
  std::optional<std::vector<LayerPlacement>> Pack() {
    std::ranges::stable_sort(experts_, std::greater(), &Expert::share_of_copy);
    for (Expert& expert : experts_) {
      if (!Shelve(expert)) return std::nullopt;
    }
    std::vector<LayerPlacement> layers;
    for (int layer = 0; layer < std::ssize(loads_); ++layer) {
      while (RelieveSlowestShard(layer)) {
      }
      layers.push_back({loads_[layer].index, static_cast<int>(loads_[layer].counts.size())});
      for (const Shelf& shelf : shelves_[layer]) {
        std::vector<int>& ids = layers.back().shards.emplace_back();
        for (const Expert* expert : shelf.experts) ids.push_back(expert->id);
        std::ranges::sort(ids);
      }
    }
    return layers;
  }

 private:
  void Put(const Expert* expert, int shard) {
    Shelf& shelf = shelves_[expert->layer][shard];
    shelf.experts.push_back(expert);
    shelf.share += expert->share_of_copy();
    free_[shard] -= loads_[expert->layer].expert_bytes;
  }

  void Take(const Expert* expert, int shard) {
    Shelf& shelf = shelves_[expert->layer][shard];
    std::erase(shelf.experts, expert);
    shelf.share -= expert->share_of_copy();
    free_[shard] += loads_[expert->layer].expert_bytes;
  }

  // The busiest experts come first. Each goes to the shard that lacks the most work for each byte
  // that it has left. So a small, fast shard gets the busiest ones, and equal shards take turns.
  bool Shelve(Expert& expert) {
    std::vector<std::pair<double, int>> needs;
    for (int shard = 0; shard < std::ssize(rooms_); ++shard) {
      if (free_[shard] < loads_[expert.layer].expert_bytes) continue;
      const double need = rooms_[shard].speed / total_speed_ - shelves_[expert.layer][shard].share;
      needs.emplace_back(need > 0 ? need / free_[shard] : need, shard);
    }
    std::ranges::stable_sort(needs, std::greater(), &std::pair<double, int>::first);
    expert.copies = std::min<int>(expert.copies, needs.size());
    for (int copy = 0; copy < expert.copies; ++copy) Put(&expert, needs[copy].second);
    return expert.copies > 0;
  }

  // Makes the move or swap that helps the layer's slowest shard most, if there is one.
  bool RelieveSlowestShard(int layer) {
    const std::vector<Shelf>& shelves = shelves_[layer];
    const auto time = [&](int shard, double added) {
      return (shelves[shard].share + added) / rooms_[shard].speed;
    };
    int slowest = 0;
    for (int shard = 1; shard < std::ssize(shelves); ++shard) {
      if (time(shard, 0) > time(slowest, 0)) slowest = shard;
    }
    struct Trade {
      double time;
      int shard = 0;
      const Expert* given = nullptr;
      const Expert* taken = nullptr;
    } best = {time(slowest, 0) * (1 - 1e-6)};
    for (int shard = 0; shard < std::ssize(shelves); ++shard) {
      for (const Expert* given : shelves[slowest].experts) {
        if (shelves[shard].Holds(given)) continue;
        const auto consider = [&](const Expert* taken, double moved) {
          const double after = std::max(time(slowest, -moved), time(shard, moved));
          if (after < best.time && !shelves[slowest].Holds(taken))
            best = {after, shard, given, taken};
        };
        if (free_[shard] >= loads_[layer].expert_bytes) consider(nullptr, given->share_of_copy());
        for (const Expert* taken : shelves[shard].experts) {
          consider(taken, given->share_of_copy() - taken->share_of_copy());
        }
      }
    }
    if (best.given == nullptr) return false;
    Take(best.given, slowest);
    if (best.taken != nullptr) {
      Take(best.taken, best.shard);
      Put(best.taken, slowest);
    }
    Put(best.given, best.shard);
    return true;
  }

  std::span<const LayerLoad> loads_;
  std::span<const ShardRoom> rooms_;
  double total_speed_ = 0;
  std::vector<Expert> experts_;
  std::vector<std::vector<Shelf>> shelves_;  // by layer and shard
  std::vector<uint64_t> free_;
};

}  // namespace

absl::StatusOr<std::vector<LayerPlacement>> PlanPlacement(std::span<const LayerLoad> loads,
                                                          std::span<const ShardRoom> rooms) {
  const auto plain = Packing(loads, rooms).Pack();
  if (!plain.has_value()) {
    uint64_t needed = 0;
    for (const LayerLoad& load : loads) needed += load.expert_bytes * load.counts.size();
    return absl::InvalidArgumentError(
        absl::StrCat("leave too little room: the routed experts take ", needed,
                     " bytes, and no expert can be cut in two"));
  }
  Packing packing(loads, rooms);
  packing.AddCopies();
  const auto copied = packing.Pack();
  const double limit = OutlookOf(*plain, loads, rooms).time * kCopiesMayCost;
  return copied.has_value() && OutlookOf(*copied, loads, rooms).time <= limit ? *copied : *plain;
}

std::vector<LayerPlacement> PlaceByIndex(std::span<const LayerPlacement> like) {
  // The first entry is 0, and the last is the count of all that the shards hold.
  std::vector<int64_t> ends(like.front().shards.size() + 1);
  for (const LayerPlacement& layer : like) {
    for (size_t shard = 0; shard < layer.shards.size(); ++shard) {
      ends[shard + 1] += std::ssize(layer.shards[shard]);
    }
  }
  std::partial_sum(ends.begin(), ends.end(), ends.begin());
  std::vector<LayerPlacement> layers(like.begin(), like.end());
  for (LayerPlacement& layer : layers) {
    const auto first_of = [&](size_t shard) {
      return static_cast<int>((ends[shard] * layer.num_experts + ends.back() / 2) / ends.back());
    };
    for (size_t shard = 0; shard < layer.shards.size(); ++shard) {
      std::vector<int>& ids = layer.shards[shard];
      ids.resize(first_of(shard + 1) - first_of(shard));
      std::iota(ids.begin(), ids.end(), first_of(shard));
    }
  }
  return layers;
}

Outlook OutlookOf(std::span<const LayerPlacement> layers, std::span<const LayerLoad> loads,
                  std::span<const ShardRoom> rooms) {
  Outlook outlook = {std::vector<double>(rooms.size())};
  for (size_t layer = 0; layer < layers.size(); ++layer) {
    const std::vector<double> shares = SharesOf(loads[layer]);
    std::vector<int> copies(shares.size());
    for (const std::vector<int>& ids : layers[layer].shards) {
      for (const int id : ids) ++copies[id];
    }
    double slowest = 0;
    for (size_t shard = 0; shard < rooms.size(); ++shard) {
      double share = 0;
      for (const int id : layers[layer].shards[shard]) share += shares[id] / copies[id];
      outlook.shares[shard] += share / layers.size();
      slowest = std::max(slowest, share / rooms[shard].speed);
    }
    outlook.time += slowest * loads[layer].expert_bytes;
  }
  return outlook;
}

}  // namespace moed::cli
