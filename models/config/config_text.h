#pragma once

#include <string>
#include <string_view>

namespace moed::internal {

// Turns a config as Python or a Windows editor saves it into JSON that a strict parser takes.
// Byte-order marks go, UTF-16 is narrowed, and NaN and Infinity become strings. Characters outside
// ASCII become '?': no router setting has any, and so the file's encoding does not matter.
std::string ToStrictJson(std::string_view bytes);

}  // namespace moed::internal
