#pragma once

#include <cstddef>

namespace moed::server {

// A copy that is part of a call's work, between any memory that kernels reach. A GPU makes a whole
// list of them in one kernel, for less than its copy engine takes to start one.
struct Move {
  std::byte* to = nullptr;
  const std::byte* from = nullptr;  // null writes zeros
  // One word, since a kernel's parameters hold a whole list.
  size_t bytes : 63 = 0;
  size_t adds : 1 = 0;  // adds aligned 64-bit counts atomically, instead of copying

  bool operator==(const Move&) const = default;
};

constexpr size_t kMaxMoves = 32;  // in one list

}  // namespace moed::server
