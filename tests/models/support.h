#pragma once

#include <cstdlib>
#include <filesystem>
#include <string>

#include "absl/status/statusor.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "moed/tests/support/folder.h"

namespace moed::model_tests {

using test::Folder;

// Whether a status has this code, and these words in its message.
inline testing::AssertionResult HasError(const absl::Status& status, absl::StatusCode code,
                                         const std::string& words) {
  const bool matches = status.code() == code && status.message().find(words) != std::string::npos;
  return testing::AssertionResult(matches) << "the status is " << status;
}
inline testing::AssertionResult IsInvalid(const absl::Status& status, const std::string& words) {
  return HasError(status, absl::StatusCode::kInvalidArgument, words);
}
template <class T>
testing::AssertionResult IsInvalid(const absl::StatusOr<T>& result, const std::string& words) {
  return IsInvalid(result.status(), words);
}

// The result's value. An error ends the test.
template <class T>
T Value(absl::StatusOr<T> result) {
  return std::move(result).value();
}

// Under $MOED_SOURCE_DIR, or else the tree that the tests were built from.
inline std::string SourcePath(const std::string& relative) {
  const char* root = std::getenv("MOED_SOURCE_DIR");
  return std::filesystem::path(root != nullptr ? root : MOED_SOURCE_DIR) / relative;
}

// The bytes of a safetensors file, right or wrong.
inline std::string SafetensorsBytes(const std::string& header, const std::string& data) {
  const uint64_t size = header.size();
  return std::string(reinterpret_cast<const char*>(&size), sizeof(size)) + header + data;
}

}  // namespace moed::model_tests
