#include "moed/server/runtime/memory/bytes.h"

#include <algorithm>
#include <utility>

namespace moed::server {

size_t TotalSize(const Pieces& pieces) {
  size_t size = 0;
  for (const std::string_view piece : pieces) size += piece.size();
  return size;
}

void Gather(const Pieces& pieces, std::byte* to) {
  for (const std::string_view piece : pieces) {
    to += piece.copy(reinterpret_cast<char*>(to), piece.size());
  }
}

void Bytes::Append(std::string_view text) {
  const auto* last = parts_.empty() ? nullptr : std::get_if<std::string>(&parts_.back());
  if (last == nullptr || last->size() >= kLongText) parts_.emplace_back();
  std::get<std::string>(parts_.back()).append(text);
  size_ += text.size();
}

void Bytes::Append(Chunk chunk) {
  size_ += chunk.bytes().size();
  parts_.emplace_back(std::move(chunk));
}

void Bytes::Append(Bytes other) {
  const size_t total = size_ + other.size_;
  for (Part& part : other.parts_) {
    const auto* text = std::get_if<std::string>(&part);
    if (text != nullptr && text->size() < kLongText) {
      Append(*text);
    } else {
      parts_.push_back(std::move(part));
    }
  }
  size_ = total;
}

std::string Bytes::ToString() const {
  std::string whole;
  whole.reserve(size_);
  for (const std::string_view piece : Slice(0, size_)) whole.append(piece);
  return whole;
}

Pieces Bytes::Slice(size_t offset, size_t size) const {
  Pieces pieces;
  for (const Part& part : parts_) {
    const auto* chunk = std::get_if<Chunk>(&part);
    const std::string_view whole =
        chunk == nullptr ? std::string_view(std::get<std::string>(part))
                         : std::string_view(reinterpret_cast<const char*>(chunk->bytes().data()),
                                            chunk->bytes().size());
    const size_t skipped = std::min(offset, whole.size());
    const std::string_view piece = whole.substr(skipped, size);
    offset -= skipped;
    size -= piece.size();
    if (!piece.empty()) pieces.push_back(piece);
  }
  return pieces;
}

}  // namespace moed::server
