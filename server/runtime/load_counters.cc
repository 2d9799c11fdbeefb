#include "moed/server/runtime/load_counters.h"

#include <algorithm>
#include <functional>
#include <utility>

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"

namespace moed::server {
namespace {

std::string Quoted(const std::string& name) {
  return absl::StrCat("\"", absl::Utf8SafeCHexEscape(name.substr(0, LoadCounters::kMaxNameBytes)),
                      "\"");
}

}  // namespace

absl::Status LoadCounters::Check(const std::string& name, size_t experts) {
  const std::lock_guard lock(mutex_);
  return CheckLocked(name, experts);
}

absl::Status LoadCounters::CheckLocked(const std::string& name, size_t experts) const {
  if (name.size() > kMaxNameBytes) {
    return absl::InvalidArgumentError(
        absl::StrCat("load_counter: has ", name.size(), " bytes, but the most is ", kMaxNameBytes));
  }
  const auto found = counters_.find(name);
  if (found == counters_.end()) {
    if (counters_.size() - layers_ < max_counters_) return absl::OkStatus();
    return absl::ResourceExhaustedError(absl::StrCat("load_counter: ", Quoted(name),
                                                     " is new, but max_load_counters (",
                                                     max_counters_, ") already exist"));
  }
  if (found->second.is_layers()) {
    return absl::InvalidArgumentError(absl::StrCat(
        "load_counter: ", Quoted(name), " is where Forward counts that layer; use another name"));
  }
  if (found->second.counts.size() == experts) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrCat("load_counter: ", Quoted(name), " counts ",
                                                 found->second.counts.size(),
                                                 " experts, but this call has ", experts));
}

absl::Status LoadCounters::Add(const std::string& name, std::span<const int64_t> counts) {
  const std::lock_guard lock(mutex_);
  if (absl::Status status = CheckLocked(name, counts.size()); !status.ok()) return status;
  LoadCounter& counter = counters_[name];
  counter.name = name;
  counter.counts.resize(counts.size());
  counter.totals.resize(counts.size());
  std::ranges::transform(counter.counts, counts, counter.counts.begin(), std::plus());
  std::ranges::transform(counter.totals, counts, counter.totals.begin(), std::plus());
  ++counter.calls;
  return absl::OkStatus();
}

void LoadCounters::AddLayer(const std::string& name, int num_experts, std::span<const int> held) {
  const std::vector<int64_t> zeros(num_experts);
  LoadCounter counter{
      .name = name, .counts = zeros, .totals = zeros, .held = std::vector<bool>(num_experts)};
  for (const int expert : held) counter.held[expert] = true;
  const std::lock_guard lock(mutex_);
  counters_[name] = std::move(counter);
  ++layers_;
}

void LoadCounters::AddChoices(const std::string& name, internal::IndexArray ids, int64_t slots) {
  const std::lock_guard lock(mutex_);
  LoadCounter& counter = counters_.at(name);
  for (int64_t slot = 0; slot < slots; ++slot) {
    const int64_t expert = ids[slot];
    if (expert < 0 || expert >= std::ssize(counter.held) || !counter.held[expert]) continue;
    ++counter.counts[expert];
    ++counter.totals[expert];
  }
  ++counter.calls;
}

absl::StatusOr<std::vector<LoadCounter>> LoadCounters::Read(const std::string& name,
                                                            AfterReading after) {
  const std::lock_guard lock(mutex_);
  const auto [first, last] =
      name.empty() ? std::pair(counters_.begin(), counters_.end()) : counters_.equal_range(name);
  if (first == last && !name.empty()) {
    return absl::NotFoundError(
        absl::StrCat("name: no call has counted its load in ", Quoted(name)));
  }
  std::vector<LoadCounter> counters;
  for (auto entry = first; entry != last; ++entry) counters.push_back(entry->second);
  for (auto entry = first; entry != last && after != AfterReading::kKeep;) {
    std::ranges::fill(entry->second.counts, 0);
    entry->second.calls = 0;
    const bool removed = after == AfterReading::kRemove && !entry->second.is_layers();
    entry = removed ? counters_.erase(entry) : std::next(entry);
  }
  return counters;
}

}  // namespace moed::server
