#include "moed/models/config/config_text.h"

namespace moed::internal {
namespace {

bool ConsumePrefix(std::string_view& text, std::string_view prefix) {
  if (!text.starts_with(prefix)) return false;
  text.remove_prefix(prefix.size());
  return true;
}

char AsciiOrPlaceholder(char c) { return static_cast<unsigned char>(c) < 0x80 ? c : '?'; }

std::string NarrowUtf16(std::string_view bytes, bool big_endian) {
  const size_t low = big_endian ? 1 : 0;
  std::string text;
  for (; bytes.size() >= 2; bytes.remove_prefix(2)) {
    text += bytes[1 - low] == 0 ? AsciiOrPlaceholder(bytes[low]) : '?';
  }
  return text;
}

std::string ToAscii(std::string_view bytes) {
  if (ConsumePrefix(bytes, "\xFF\xFE")) return NarrowUtf16(bytes, /*big_endian=*/false);
  if (ConsumePrefix(bytes, "\xFE\xFF")) return NarrowUtf16(bytes, /*big_endian=*/true);
  ConsumePrefix(bytes, "\xEF\xBB\xBF");
  std::string text;
  for (const char c : bytes) text += AsciiOrPlaceholder(c);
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
