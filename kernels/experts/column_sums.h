#pragma once

#include <cstdint>

namespace moed::internal {

// What the CPU has summed for a run of a target's columns, before biases and the activation. Each
// of the group's rows has kPitch values: the columns' outputs in the matrix's order, with up's from
// kMostColumns on when they are a half of their own.
struct ColumnSums {
  static constexpr int kMostColumns = 128;
  // The extra line keeps the rows from sharing the same sets of the cache.
  static constexpr int64_t kPitch = 2 * kMostColumns + 16;

  float* values;
  int first_column;
  int columns;
};

}  // namespace moed::internal
