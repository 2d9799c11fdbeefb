// Each expert's rows are cut into groups that fit the cache, and each group's columns into pieces.
// A share is a run of pieces, so that with few rows each weight is read once, by one thread.
#include "moed/kernels/experts/project_shares.h"

#include <algorithm>
#include <numeric>
#include <vector>

#include "moed/kernels/core/cpu/nodes.h"
#include "moed/kernels/core/cpu/parallel.h"

namespace moed::internal {
namespace {

std::vector<RowGroup> GroupLoneRows(const ProjectStage& stage) {
  std::vector<RowGroup> groups;
  for (int slot = 0; slot < stage.rows; ++slot) {
    stage.StoreLoneRow(slot);
    if (const int expert = stage.LoneExpert(slot); expert >= 0) groups.push_back({expert, slot, 1});
  }
  std::ranges::sort(groups, {}, &RowGroup::expert);
  return groups;
}

std::vector<RowGroup> GroupRows(const ProjectStage& stage, bool amx) {
  // The tokens fill half of a common L2 cache as F32, or of the larger one that comes with AMX.
  const int width = stage.source.width;
  const int token_bytes = width * (stage.source.dtype == DType::kBF16 ? 2 : 4);
  // A matrix as narrow as a router's has too few columns for all threads, so they share its rows.
  const int most_on_amx = std::min((1 << 20) / token_bytes, stage.matrices.outputs / 4);
  const int most =
      amx ? std::clamp(most_on_amx / 32 * 32, 32, 256) : std::clamp((128 << 10) / width, 8, 64);
  std::vector<RowGroup> groups;
  for (int expert = 0; expert < stage.matrices.experts; ++expert) {
    int row = stage.FirstRow(expert);
    const int end = stage.FirstRow(expert + 1);
    for (auto left = static_cast<int>(CeilDiv<int64_t>(end - row, most)); left > 0; --left) {
      groups.push_back({expert, row, (end - row) / left});
      row += groups.back().rows;
    }
  }
  return groups;
}

int PieceColumns(const ProjectStage& stage, bool amx, int64_t groups, int threads) {
  // A transposed matrix is read along its outputs, so narrow pieces would be short reads.
  if (stage.matrices.transposed) return 128;
  // AMX multiplies two tiles of outputs at once, but one is better than an idle thread.
  return amx && groups * stage.width() >= int64_t{32} * threads ? 32 : 16;
}

// The pieces of all groups are numbered in turn.
class Pieces {
 public:
  Pieces(const ProjectStage& stage, const std::vector<RowGroup>& groups, int least_amx_rows,
         int threads)
      : columns_(PieceColumns(stage, least_amx_rows != kNoAmx, std::ssize(groups), threads)),
        per_group_(CeilDiv(stage.width(), columns_)) {
    const int64_t weights = int64_t{stage.matrices.inputs} * stage.matrices.outputs / per_group_;
    costs_.reserve(groups.size());
    for (const RowGroup& group : groups) {
      // In quarters of a byte for each weight, as the two units compare on Emerald Rapids.
      const int cost = group.rows >= least_amx_rows ? 16 + group.rows / 2 : 6 + 2 * group.rows;
      costs_.push_back(CeilDiv<int64_t>(weights * cost, 4));
    }
  }

  int columns() const { return columns_; }
  int64_t per_group() const { return per_group_; }

  int64_t Cost(int64_t first_group, int64_t end_group) const {
    return per_group_ *
           std::accumulate(costs_.begin() + first_group, costs_.begin() + end_group, int64_t{0});
  }

  // Adds the ends of the shares of these groups. Each share starts with nothing in the cache, so
  // the first are long. They shrink to `least_cost`, so that the threads finish together.
  void Cut(int64_t first_group, int64_t end_group, int threads, int64_t least_cost,
           std::vector<int64_t>& ends) const {
    const int64_t end = end_group * per_group_;
    int64_t left = Cost(first_group, end_group);
    for (int64_t piece = first_group * per_group_; piece < end; ends.push_back(piece)) {
      const int64_t wanted = std::min(std::max(left / threads / 2, least_cost), kMaxTaskCost);
      for (const int64_t rest = left - wanted; piece < end && left > rest;) {
        const int64_t cost = costs_[piece / per_group_];
        const int64_t taken = std::min(CeilDiv(left - rest, cost), per_group_ - piece % per_group_);
        piece += taken;
        left -= taken * cost;
      }
    }
  }

 private:
  int columns_;
  int64_t per_group_;
  std::vector<int64_t> costs_;  // of one piece of each group
};

}  // namespace

void ShareProjection(const ProjectStage& stage, int least_amx_rows, ThreadPool* threads,
                     absl::FunctionRef<void(const RowGroup& group, int begin, int end)> project) {
  const std::vector<RowGroup> groups =
      stage.lone.ids ? GroupLoneRows(stage) : GroupRows(stage, least_amx_rows != kNoAmx);
  if (groups.empty()) return;
  const int thread_count = threads == nullptr ? 1 : threads->threads();
  const Pieces pieces(stage, groups, least_amx_rows, thread_count);
  const int64_t cost = pieces.Cost(0, std::ssize(groups));
  const int64_t least_cost = CeilDiv(cost, TasksFor(threads, cost));

  // SpreadOverNodes puts each expert's weights on a node, so no share spans two.
  const Nodes& nodes = Nodes::Usable();
  std::vector<int64_t> bounds = {0};
  std::vector<int64_t> node_ends;
  for (int node = 0; node < nodes.count(); ++node) {
    const auto first_group = [&](int of) {
      const int64_t expert = nodes.FirstOf(of, stage.matrices.experts);
      return std::ranges::lower_bound(groups, expert, {}, &RowGroup::expert) - groups.begin();
    };
    pieces.Cut(first_group(node), first_group(node + 1), thread_count, least_cost, bounds);
    if (nodes.count() > 1) node_ends.push_back(std::ssize(bounds) - 1);
  }

  const auto project_shares = [&](int first_share, int end_share) {
    for (int64_t piece = bounds[first_share], end = bounds[end_share]; piece < end;) {
      const int64_t first = piece % pieces.per_group();
      const int64_t taken = std::min(end - piece, pieces.per_group() - first);
      project(groups[piece / pieces.per_group()], static_cast<int>(first * pieces.columns()),
              std::min(static_cast<int>((first + taken) * pieces.columns()), stage.width()));
      piece += taken;
    }
  };
  const int shares = static_cast<int>(bounds.size()) - 1;
  ParallelFor(threads, shares, CeilDiv<int64_t>(cost, shares), project_shares,
              std::move(node_ends));
}

}  // namespace moed::internal
