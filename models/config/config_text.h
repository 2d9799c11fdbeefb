#pragma once

#include <string>
#include <string_view>

namespace moed::internal {

// Turns a config as Python or a Windows editor saves it into JSON that a strict parser takes.
// A UTF-8 byte order mark is dropped, and NaN and Infinity become strings. Bytes outside ASCII
// become '?', which is safe because no setting that moed reads contains any.
std::string ToStrictJson(std::string_view bytes);

}  // namespace moed::internal
