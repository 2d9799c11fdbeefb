#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "moed/tests/support/folder.h"
#include "moed/tests/support/process.h"
#include "moed/tests/support/text.h"
#include "moed/v1/tensor.pb.h"

namespace moed::client_tests {

using test::Eventually;
using test::OneLine;
using test::Process;
using test::ProgramPath;
using test::ServerProcess;
using test::SourcePath;

// Lets a server stop without waiting for idle clients to hang up.
inline constexpr char kNoDrain[] = "--drain-seconds=0";

inline absl::Status StatusOf(const absl::Status& status) { return status; }
template <typename T>
absl::Status StatusOf(const absl::StatusOr<T>& result) {
  return result.status();
}

// Whether a Status or StatusOr has this code, and these words in its message.
testing::AssertionResult HasError(const absl::Status& status, absl::StatusCode code,
                                  const std::string& words);
testing::AssertionResult IsInvalid(const auto& result, const std::string& words) {
  return HasError(StatusOf(result), absl::StatusCode::kInvalidArgument, words);
}

// The result's value. An error fails the test and gives an empty one.
template <typename T>
T Value(absl::StatusOr<T> result) {
  EXPECT_EQ(result.status(), absl::OkStatus());
  return result.ok() ? *std::move(result) : T();
}

using Tensors = std::map<std::string, v1::Tensor>;
Tensors LoadTensors(const std::string& path);

class Scratch : public test::Folder {
 public:
  // Returns the file's path.
  std::string Save(const std::string& name, const Tensors& tensors) const;
};

// The bytes of a safetensors file, right or wrong.
std::string SafetensorsBytes(const std::string& header, const std::string& data);

struct Outcome {
  int status = -1;  // -1 when the program did not exit by itself
  std::string out;
  std::string err;
};

// Runs a program, which is looked up in PATH unless its name has a slash.
Outcome RunProgram(std::vector<std::string> arguments);
Outcome RunMoectl(std::vector<std::string> arguments);
testing::AssertionResult Succeeded(const Outcome& outcome);
testing::AssertionResult FailedWith(const Outcome& outcome, const std::string& words);

}  // namespace moed::client_tests
