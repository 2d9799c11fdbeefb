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
    VerifyRounds(60, RandomExpertsCall);
    VerifyRounds(40, [](Random& random) { return RandomRouteGradient(random); });
    VerifyRounds(20, RandomUnpermuteGradient);
  }
}

}  // namespace
}  // namespace moed::test
