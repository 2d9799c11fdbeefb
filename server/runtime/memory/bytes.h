// A message's bytes in pieces, so that large tensors are never copied just to be contiguous.
#pragma once

#include <cstddef>
#include <string>
#include <string_view>
#include <utility>
#include <variant>

#include "absl/container/inlined_vector.h"
#include "moed/server/runtime/memory/chunk_pool.h"

namespace moed::server {

// Bytes that someone else owns.
using Pieces = absl::InlinedVector<std::string_view, 2>;

size_t TotalSize(const Pieces& pieces);
void Gather(const Pieces& pieces, std::byte* to);

// Bytes on their way to a client.
class Bytes {
 public:
  using Part = std::variant<std::string, Chunk>;
  using Parts = absl::InlinedVector<Part, 1>;
  // From this size on, a text is handed on as a part of its own, and not copied.
  static constexpr size_t kLongText = 16 << 10;

  Bytes() = default;
  explicit Bytes(std::string text) : size_(text.size()) { parts_.emplace_back(std::move(text)); }

  void Append(std::string_view text);
  void Append(Chunk chunk);
  void Append(Bytes other);

  size_t size() const { return size_; }
  std::string ToString() const;
  // Views of `size` bytes from `offset` on, which last until the next Append.
  Pieces Slice(size_t offset, size_t size) const;
  Parts TakeParts() && { return std::move(parts_); }

 private:
  Parts parts_;
  size_t size_ = 0;
};

}  // namespace moed::server
