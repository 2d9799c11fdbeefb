#include "moed/models/config/config_text.h"

#include <algorithm>

namespace moed::internal {
namespace {

std::string ToAscii(std::string_view bytes) {
  std::string text(bytes.substr(bytes.starts_with("\xEF\xBB\xBF") ? 3 : 0));
  std::ranges::replace_if(
      text, [](unsigned char c) { return c >= 0x80; }, '?');
  return text;
}

// The length of the string literal that `text` starts with, quotes included.
size_t LiteralLength(std::string_view text) {
  size_t end = 1;
  while (end < text.size() && text[end] != '"') end += text[end] == '\\' ? 2 : 1;
  return end < text.size() ? end + 1 : text.size();
}

std::string_view NonFinitePrefix(std::string_view text) {
  for (const std::string_view word : {"NaN", "Infinity", "-Infinity"}) {
    if (text.starts_with(word)) return word;
  }
  return {};
}

std::string QuoteNonFinite(std::string_view text) {
  std::string json;
  while (!text.empty()) {
    if (const std::string_view word = NonFinitePrefix(text); !word.empty()) {
      json.append("\"").append(word).append("\"");
      text.remove_prefix(word.size());
    } else {
      const size_t length = text.front() == '"' ? LiteralLength(text) : 1;
      json.append(text.substr(0, length));
      text.remove_prefix(length);
    }
  }
  return json;
}

}  // namespace

std::string ToStrictJson(std::string_view bytes) { return QuoteNonFinite(ToAscii(bytes)); }

}  // namespace moed::internal
