#pragma once

#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"

namespace moed::internal {

// What a clone without Git LFS has in place of a large file.
inline constexpr std::string_view kLfsPointer = "version https://git-lfs";
inline constexpr char kLfsAdvice[] = "a Git LFS pointer; fetch the file with `git lfs pull`";

template <class... Parts>
absl::Status Invalid(const Parts&... parts) {
  return absl::InvalidArgumentError(absl::StrCat(parts...));
}

// Puts `source`, such as a file's path, before an error's message.
inline absl::Status Within(const std::string& source, const absl::Status& status) {
  if (status.ok()) return status;
  return {status.code(), absl::StrCat(source, ": ", status.message())};
}

template <class T>
absl::StatusOr<T> Within(const std::string& source, absl::StatusOr<T> result) {
  if (result.ok()) return result;
  return Within(source, result.status());
}

}  // namespace moed::internal
