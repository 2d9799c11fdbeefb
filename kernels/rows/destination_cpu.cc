#include "moed/kernels/rows/destination_cpu.h"

#include <algorithm>
#include <cstring>

#include "moed/kernels/core/cpu/parallel.h"

namespace moed::internal {
namespace {

constexpr int64_t kIndexCost = 32;

}  // namespace

Destination::Destination(const RowMap& map, void* y, int64_t row_bytes)
    : map_(map),
      y_(static_cast<std::byte*>(y)),
      row_bytes_(row_bytes),
      written_rows_(map.WrittenRows()),
      scale_rows_(map.trimmed ? written_rows_ : map.rows),
      scale_pitch_(RoundUp<int64_t>(scale_rows_, 4)) {}

void Destination::Fill(ThreadPool* threads, int64_t read_bytes_per_token,
                       absl::FunctionRef<void(int begin, int end)> scatter) const {
  if (map_.verify && map_.row_tokens) Verify(threads);
  if (map_.ZeroesPadding()) ClearPadding(threads);
  for (int64_t row = scale_rows_; map_.transposed && row < scale_pitch_; ++row) ClearScales(row);
  if (map_.tokens == 0) return;
  const int64_t written_bytes = filled_rows() * row_bytes_ / map_.tokens;
  ParallelFor(threads, map_.tokens,
              read_bytes_per_token + written_bytes + map_.slots_per_token * kIndexCost, scatter);
}

void Destination::FindTargets(int token, std::vector<Target>& targets) const {
  targets.clear();
  const int first = token * map_.slots_per_token;
  for (int slot = first; slot < first + map_.slots_per_token; ++slot) {
    const int row = map_.Row(slot);
    if (row < 0 || row >= written_rows_) continue;
    targets.push_back({slot, row});
    if (map_.row_weights != nullptr) map_.row_weights[row] = map_.weights[slot];
  }
}

void Destination::WriteScales(int row, const void* words) const {
  if (map_.scales == nullptr) return;
  uint32_t* to = map_.scales + map_.ScaleAt(row, 0, scale_pitch_);
  const auto* from = static_cast<const std::byte*>(words);
  const size_t bytes = map_.scale_words * sizeof(uint32_t);
  if (!map_.transposed) {
    std::memcpy(to, from, bytes);
    return;
  }
  const int64_t pitch = map_.rows_per_expert == 0 ? scale_pitch_ : map_.rows_per_expert;
  for (size_t i = 0; i < bytes; i += sizeof(uint32_t), to += pitch) {
    std::memcpy(to, from + i, sizeof(uint32_t));
  }
}

void Destination::ClearValues(int row) const {
  if (y_ != nullptr) std::memset(y_ + row * row_bytes_, 0, row_bytes_);
}

int64_t Destination::filled_rows() const {
  return std::min(written_rows_, map_.tokens * map_.slots_per_token);
}

void Destination::Verify(ThreadPool* threads) const {
  ParallelFor(threads, map_.rows, map_.slots_per_token * kIndexCost, [&](int begin, int end) {
    for (int row = begin; row < end; ++row) map_.VerifyRow(row);
  });
  ParallelFor(threads, map_.tokens * map_.slots_per_token, kIndexCost, [&](int begin, int end) {
    for (int slot = begin; slot < end; ++slot) map_.VerifySlot(slot);
  });
}

void Destination::ClearPadding(ThreadPool* threads) const {
  int64_t padding = 0;
  for (int row = 0; row < written_rows_; ++row) padding += map_.IsPadding(row) ? 1 : 0;
  if (padding == 0) return;
  const int64_t cost = kIndexCost + padding * row_bytes_ / written_rows_;
  ParallelFor(threads, written_rows_, cost, [&](int begin, int end) {
    for (int row = begin; row < end; ++row) {
      if (!map_.IsPadding(row)) continue;
      ClearValues(row);
      ClearScales(row);
      if (map_.row_weights != nullptr) map_.row_weights[row] = 0;
    }
  });
}

void Destination::ClearScales(int64_t row) const {
  if (map_.scales == nullptr) return;
  for (int word = 0; word < map_.scale_words; ++word) {
    map_.scales[map_.ScaleAt(row, word, scale_pitch_)] = 0;
  }
}

}  // namespace moed::internal
