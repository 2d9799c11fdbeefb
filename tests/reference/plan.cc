#include <algorithm>
#include <cmath>
#include <vector>

#include "moed/tests/reference/reference.h"
#include "moed/tests/reference/slots.h"

namespace moed::reference {
namespace {

using Queue = std::vector<int64_t>;  // one local expert's slots, in order

int LocalExperts(const LayoutOptions& layout) {
  int fitting = 0;
  for (int64_t e = layout.first_expert; e < layout.num_experts; e += layout.expert_stride) {
    ++fitting;
  }
  return layout.local_experts.value_or(fitting);
}

std::vector<int64_t> LocalOfGlobal(const LayoutOptions& layout, const Tensor& expert_map) {
  std::vector<int64_t> local(layout.num_experts, -1);
  if (expert_map) {
    for (int e = 0; e < layout.num_experts; ++e) local[e] = IndexAt(expert_map, e);
    return local;
  }
  const int count = LocalExperts(layout);
  for (int j = 0; j < count; ++j) local.at(layout.first_expert + j * layout.expert_stride) = j;
  return local;
}

std::vector<Queue> Enqueue(const LayoutOptions& layout, const Slots& slots,
                           const Tensor& expert_map, Answer& answer) {
  const std::vector<int64_t> local = LocalOfGlobal(layout, expert_map);
  std::vector<Queue> queues(LocalExperts(layout));
  for (int64_t slot = 0; slot < std::ssize(slots.ids); ++slot) {
    const int64_t id = slots.ids[slot];
    if (id < 0 || id >= layout.num_experts || local[id] == -1) continue;
    if (local[id] < -1 || local[id] >= std::ssize(queues)) {
      answer.Report(Fault::kBadExpertMap, id);
      continue;
    }
    const auto self = slots.ids.begin() + slot;
    if (layout.merge_duplicates && std::find(self - slot % slots.per_token, self, id) != self) {
      continue;
    }
    queues[local[id]].push_back(slot);
  }
  return queues;
}

void ApplyCapacity(const LayoutOptions& layout, const Slots& slots, Queue& queue) {
  if (!layout.expert_capacity || std::ssize(queue) <= *layout.expert_capacity) return;
  if (layout.drop == Drop::kLightest) {
    const auto weight = [&](int64_t slot) { return std::fmax(slots.weights[slot], -INFINITY); };
    std::stable_sort(queue.begin(), queue.end(),
                     [&](int64_t a, int64_t b) { return weight(a) > weight(b); });
  }
  queue.resize(*layout.expert_capacity);
  std::sort(queue.begin(), queue.end());
}

std::vector<int64_t> Offsets(const LayoutOptions& layout, const std::vector<Queue>& queues) {
  std::vector<int64_t> offsets = {0};
  for (const Queue& queue : queues) {
    const int64_t padded = RoundUp(std::ssize(queue), layout.align);
    offsets.push_back(offsets.back() +
                      (layout.pad_to_capacity ? layout.expert_capacity.value_or(0) : padded));
  }
  return offsets;
}

int64_t RowBound(const LayoutOptions& layout, const Slots& slots, bool from_mask) {
  if (layout.rows) return *layout.rows;
  const int64_t local = LocalExperts(layout);
  if (layout.pad_to_capacity) return local * layout.expert_capacity.value_or(0);
  int64_t choices = std::ssize(slots.ids);
  if (from_mask) choices = std::min<int64_t>(choices, layout.max_choices.value_or(INT32_MAX));
  return (choices + std::min(local, choices) * (layout.align - 1)) / layout.align * layout.align;
}

int64_t CountChoices(const std::vector<Queue>& queues) {
  int64_t count = 0;
  for (const Queue& queue : queues) count += std::ssize(queue);
  return count;
}

void AddExpertTables(const std::vector<Queue>& queues, const std::vector<int64_t>& offsets,
                     Answer& answer) {
  const int64_t local = std::ssize(queues);
  answer.tensors["offsets"] =
      HostTensor::Of(DType::kI32, {local + 1}, {offsets.begin(), offsets.end()});
  HostTensor& counts = answer.Add("counts", DType::kI32, {local});
  HostTensor& ends = answer.Add("ends", DType::kI32, {local});
  for (int64_t j = 0; j < local; ++j) {
    counts.Set(j, queues[j].size());
    ends.Set(j, offsets[j] + queues[j].size());
  }
}

void AddRowTables(const Slots& slots, const std::vector<Queue>& queues,
                  const std::vector<int64_t>& offsets, int64_t rows, Answer& answer) {
  const int64_t local = std::ssize(queues);
  HostTensor& slot_rows = answer.Add("slot_rows", DType::kI32, {slots.tokens, slots.per_token}, -1);
  HostTensor& row_tokens = answer.Add("row_tokens", DType::kI32, {rows}, -1);
  HostTensor& row_experts = answer.Add("row_experts", DType::kI32, {rows}, -1);
  HostTensor& row_slots = answer.Add("row_slots", DType::kI32, {rows}, slots.ids.size());
  HostTensor& expert_rows = answer.Add("expert_rows", DType::kI32, {slots.tokens, local}, -1);
  for (int64_t j = 0; j < local; ++j) {
    int64_t row = offsets[j];
    for (const int64_t slot : queues[j]) {
      const int64_t token = slot / slots.per_token;
      slot_rows.Set(slot, row);
      row_tokens.Set(row, token);
      row_experts.Set(row, j);
      row_slots.Set(row, slot);
      if (expert_rows[token * local + j] < 0) expert_rows.Set(token * local + j, row);
      ++row;
    }
  }
}

void AddTileTables(int align, Answer& answer) {
  const HostTensor& row_experts = answer["row_experts"];
  const int64_t tiles = row_experts.size() / align;
  HostTensor& experts = answer.Add("tile_experts", DType::kI32, {tiles}, -1);
  HostTensor& limits = answer.Add("tile_limits", DType::kI32, {tiles}, -1);
  for (int64_t row = 0; row < row_experts.size(); ++row) {
    if (row_experts[row] < 0) continue;
    experts.Set(row / align, row_experts[row]);
    limits.Set(row / align, row + 1);
  }
  answer.Add("num_tiles", DType::kI32, {1}, answer["num_rows"][0] / align);
}

void AddRankTables(const LayoutOptions& layout, const Slots& slots, Answer& answer) {
  // Dealing the experts out in turn gives each rank its number of them.
  std::vector<int> owners(layout.num_experts);
  for (int e = 0; e < layout.num_experts; ++e) owners[e] = e % layout.ranks;
  std::ranges::sort(owners);
  HostTensor& counts = answer.Add("rank_counts", DType::kI32, {layout.ranks});
  HostTensor& bound = answer.Add("token_ranks", DType::kBool, {slots.tokens, layout.ranks});
  for (int64_t slot = 0; slot < std::ssize(slots.ids); ++slot) {
    const int64_t id = slots.ids[slot];
    if (id < 0 || id >= layout.num_experts) continue;
    const int64_t rank = owners[id];
    const int64_t at = slot / slots.per_token * layout.ranks + rank;
    if (bound[at] == 0) counts.Set(rank, counts[rank] + 1);
    bound.Set(at, 1);
  }
}

}  // namespace

Answer Compute(const Plan::Options& options, const Plan::Inputs& inputs, Rows rows) {
  const LayoutOptions& layout = options.layout;
  const Slots slots = ReadSlots(inputs);
  Answer answer;
  std::vector<Queue> queues = Enqueue(layout, slots, inputs.expert_map, answer);
  const int64_t wanting = CountChoices(queues);
  for (Queue& queue : queues) ApplyCapacity(layout, slots, queue);

  std::vector<int64_t> offsets = Offsets(layout, queues);
  const int64_t bound = RowBound(layout, slots, static_cast<bool>(inputs.mask));
  if (offsets.back() > bound && !layout.truncate) answer.Report(Fault::kTooFewRows, offsets.back());
  for (int64_t& offset : offsets) offset = std::min(offset, bound);
  for (size_t j = 0; j < queues.size(); ++j) {
    queues[j].resize(std::min(std::ssize(queues[j]), offsets[j + 1] - offsets[j]));
  }

  answer.Add("num_rows", DType::kI32, {1}, offsets.back());
  answer.Add("num_dropped", DType::kI32, {1}, wanting - CountChoices(queues));
  AddExpertTables(queues, offsets, answer);
  const bool trimmed = rows == Rows::kTrimmed && !layout.rows;
  AddRowTables(slots, queues, offsets, trimmed ? offsets.back() : bound, answer);
  AddTileTables(layout.align, answer);
  if (layout.ranks > 0) AddRankTables(layout, slots, answer);
  return answer;
}

}  // namespace moed::reference
