#pragma once

#include <gtest/gtest.h>

#include <string>

#include "absl/status/status.h"
#include "absl/strings/match.h"
#include "moed/tests/support/process.h"

#define EXPECT_OK(expression) EXPECT_TRUE(::moed::test::IsOk(expression))
#define ASSERT_OK(expression) ASSERT_TRUE(::moed::test::IsOk(expression))

namespace moed::test {

inline testing::AssertionResult IsOk(const absl::Status& status) {
  if (status.ok()) return testing::AssertionSuccess();
  return testing::AssertionFailure() << status;
}

// Whether it has this code, and a message that starts with `field`.
inline testing::AssertionResult Fails(const absl::Status& status, absl::StatusCode code,
                                      const std::string& field) {
  if (status.code() == code && absl::StartsWith(status.message(), field)) {
    return testing::AssertionSuccess();
  }
  return testing::AssertionFailure()
         << "got " << status << "; expected " << code << " starting with \"" << field << "\"";
}

}  // namespace moed::test
