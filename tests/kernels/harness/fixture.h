// Every test runs on each device, and its name ends in /cpu or /cuda. Those too heavy for
// compute-sanitizer have Large in their name. Property tests read two variables:
//
//   MOED_TEST_ROUNDS  the rounds that each runs; or, below 1, a share of its usual number
//   MOED_TEST_SEED    the first round's seed, so a failure's seed and one round repeat it
#pragma once

#include <functional>
#include <limits>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "gtest/gtest.h"
#include "moed/tests/kernels/harness/cases.h"
#include "moed/tests/kernels/harness/execute.h"

namespace moed::test {

testing::AssertionResult Ok(const absl::Status& status);

class DeviceTest : public testing::TestWithParam<DeviceKind> {
 protected:
  void SetUp() override;
  Device& device() const { return *FindDevice(GetParam()); }

  // Whether the call gives the reference's outputs and fault.
  template <class Op>
  testing::AssertionResult Matches(const Case<Op>& call, const Staging& staging = {}) {
    return Ok(Verify(device(), call, staging));
  }

  // The call's results. Ends the test if it cannot run.
  template <class Op>
  Result Get(const Case<Op>& call, const Staging& staging = {}) {
    return OrThrow(Execute(device(), call, staging));
  }

  // Stops after a few failures.
  static void ForRounds(int rounds, const std::function<absl::Status(Random&)>& round);

  // Verifies the case that `make` draws in each round, staged at random.
  template <class Make>
  void VerifyRounds(int rounds, Make make) {
    ForRounds(rounds, [&](Random& random) {
      const auto call = make(random);
      return Verify(device(), call, RandomStaging(random));
    });
  }

 private:
  static Result OrThrow(absl::StatusOr<Result> result);
};

std::string DeviceName(const testing::TestParamInfo<DeviceKind>& info);

// NOLINTBEGIN(bugprone-macro-parentheses): `Suite` is a type.
#define MOED_DEVICE_SUITE(Suite)                                                          \
  class Suite : public DeviceTest {};                                                     \
  INSTANTIATE_TEST_SUITE_P(, Suite, testing::Values(DeviceKind::kCpu, DeviceKind::kCuda), \
                           DeviceName)
// NOLINTEND(bugprone-macro-parentheses)

using Values = std::vector<double>;
constexpr double kInf = std::numeric_limits<double>::infinity();

HostTensor F32(const Shape& shape, const Values& values);
HostTensor Bf16(const Shape& shape, const Values& values);
HostTensor I32(const Shape& shape, const Values& values);

// Whether `tensor` holds `values`, each to within `tolerance`. NaN matches NaN.
testing::AssertionResult Holds(const HostTensor& tensor, const Values& values,
                               double tolerance = 0);

}  // namespace moed::test
