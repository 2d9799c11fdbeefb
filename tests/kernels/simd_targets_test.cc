#include <cmath>

#include "hwy/targets.h"
#include "moed/tests/kernels/harness/expert_cases.h"
#include "moed/tests/kernels/harness/fixture.h"

namespace moed::test {
namespace {

class SimdTargetsTest : public DeviceTest {
 protected:
  void TearDown() override { hwy::SetSupportedTargetsForTest(0); }
};
INSTANTIATE_TEST_SUITE_P(, SimdTargetsTest, testing::Values(DeviceKind::kCpu), DeviceName);

// Other tests see only the best target that the machine has.
TEST_P(SimdTargetsTest, EachMatches) {
  for (const int64_t target : hwy::SupportedAndGeneratedTargets()) {
    SCOPED_TRACE(hwy::TargetName(target));
    hwy::SetSupportedTargetsForTest(target);
    VerifyRounds(200, [](Random& random) { return RandomRoute(random); });
    VerifyRounds(50, [](Random& random) { return RandomPermute(random, random.OneIn(2)); });
    VerifyRounds(60, [](Random& random) { return RandomUnpermute(random); });
    VerifyRounds(80, RandomQuantize);
    VerifyRounds(80, RandomBlockQuantize);
    VerifyRounds(60, RandomExpertsCall);
    VerifyRounds(40, RandomQuantizedExpertsCall);
    VerifyRounds(40, [](Random& random) { return RandomRouteGradient(random); });
    VerifyRounds(30, RandomRouteWithLosses);
    VerifyRounds(20, RandomLossGradient);
    VerifyRounds(20, RandomUnpermuteGradient);
  }
}

// AMX looks up a block's weights in a table for its scale, and others build it from its bits.
TEST_P(SimdTargetsTest, EachMxfp4ScaleIsAnExactPowerOfTwo) {
  constexpr int kOutputs = 192;
  constexpr int kFirstScale = 32;  // which keeps every sum a normal number
  Random random(1);
  Case<Experts> call = MakeExperts(random, DType::kU8, DType::kF32, {3, 1, 1, kOutputs, 32});
  HostTensor& scales = call.in["down_scales"];
  for (const int64_t target : hwy::SupportedAndGeneratedTargets()) {
    SCOPED_TRACE(hwy::TargetName(target));
    hwy::SetSupportedTargetsForTest(target);
    for (int output = 0; output < kOutputs; ++output) scales.Set(output, 127);
    const HostTensor unscaled = Get(call)["x"];
    ASSERT_NE(unscaled[0], 0);
    for (int output = 0; output < kOutputs; ++output) scales.Set(output, kFirstScale + output);
    const HostTensor scaled = Get(call)["x"];
    for (int i = 0; i < scaled.size(); ++i) {
      ASSERT_EQ(scaled[i], std::ldexp(unscaled[i], kFirstScale + i % kOutputs - 127)) << i;
    }
  }
}

}  // namespace
}  // namespace moed::test
