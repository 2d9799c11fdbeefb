#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"

namespace moed::cli {

// Writes the pieces to `path`, which then has either all of them or what it had before. Links are
// followed, and an existing file keeps its permissions. What cannot be replaced is simply written
// to: a pipe, a device, a descriptor such as /dev/stdout, a mount point, or a file in a folder that
// takes no new one.
absl::Status ReplaceFile(const std::string& path, const std::vector<std::string_view>& pieces);

// Whether text on standard output would end up in this file, and so spoil it.
bool IsStandardOutput(const std::string& path);

}  // namespace moed::cli
