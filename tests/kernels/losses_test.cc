// A router's losses and the padding mask. The Python tests compare them with Megatron-Core.
#include <cmath>

#include "moed/tests/kernels/harness/fixture.h"

namespace moed::test {
namespace {

MOED_DEVICE_SUITE(LossesTest);

TEST_P(LossesTest, RouteMatches) { VerifyCpuOnlyRounds(200, RandomRouteWithLosses); }

TEST_P(LossesTest, TheGradientMatches) { VerifyCpuOnlyRounds(100, RandomLossGradient); }

// Large enough that the threads share it.
TEST_P(LossesTest, DispatchMatches) {
  Random random(1);
  for (const Model& model : {Models().front(), Models().back()}) {
    Case<Dispatch> call = ModelDispatch(random, model, 1200, 8);
    call.options.losses = {.sequences = 3};
    call.in["padding_mask"] = random.Uniform(DType::kBool, {1200}, 0, 0.6);
    EXPECT_TRUE(Ok(VerifyCpuOnly(call))) << model.name;
  }
}

TEST_P(LossesTest, ABadTotalCountIsAFault) {
  for (const double bad : {-1.0, kInf}) {
    const Case<Route> call{
        {.router = {.top_k = 1}, .losses = LossOptions()},
        {{"logits", F32({1, 3}, {0, 1, 2})}, {"total_counts", F32({1, 3}, {4, bad, 2})}}};
    EXPECT_TRUE(Ok(VerifyCpuOnly(call)));
    if (GetParam() != DeviceKind::kCpu) continue;
    EXPECT_EQ(Get(call).status, EncodeFault(Fault::kBadTotal, 1));
  }
}

// A call is refused before its memory is looked at, so this needs no GPU.
template <class Op>
std::string RefusalOnAGpu(const typename Op::Options& options, const typename Op::Inputs& in) {
  const absl::Status status =
      moed::Run<Op>(options, in, *Op::Describe(options, in), {.device = DeviceKind::kCuda});
  return absl::IsUnimplemented(status) ? absl::StrCat(status.message()) : "";
}

TEST(LossesRefusalTest, NamesWhatAGpuLacks) {
  const RouterOptions router{.top_k = 2};
  const Tensor logits(DType::kF32, {4, 8});
  EXPECT_TRUE(
      RefusalOnAGpu<Route>({router}, {.logits = logits, .padding_mask = {DType::kBool, {4}}})
          .starts_with("padding_mask: "));
  EXPECT_TRUE(RefusalOnAGpu<Route>({.router = router, .losses = LossOptions()}, {logits})
                  .starts_with("losses: "));
  EXPECT_TRUE(
      RefusalOnAGpu<RouteGradient>({router}, {.logits = logits, .grad_z_loss = {DType::kF32, {1}}})
          .starts_with("losses: "));
  EXPECT_EQ(RefusalOnAGpu<Route>({router}, {logits}), "");
}

}  // namespace
}  // namespace moed::test
