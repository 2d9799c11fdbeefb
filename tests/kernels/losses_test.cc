// A router's losses and the padding mask. The Python tests compare them with Megatron-Core.
#include <cmath>

#include "moed/tests/kernels/harness/fixture.h"

namespace moed::test {
namespace {

MOED_DEVICE_SUITE(LossesTest);

TEST_P(LossesTest, RouteMatches) { VerifyRounds(200, RandomRouteWithLosses); }

TEST_P(LossesTest, TheGradientMatches) { VerifyRounds(100, RandomLossGradient); }

// Large enough that the threads share it.
TEST_P(LossesTest, DispatchMatches) {
  Random random(1);
  for (const Model& model : {Models().front(), Models().back()}) {
    Case<Dispatch> call = ModelDispatch(random, model, 1200, 8);
    call.options.losses = {.sequences = 3};
    call.in["padding_mask"] = random.Uniform(DType::kBool, {1200}, 0, 0.6);
    EXPECT_TRUE(Matches(call)) << model.name;
  }
}

// A GPU counts a long sequence in several blocks.
TEST_P(LossesTest, LongSequencesMatchAndRepeatTheirBits) {
  Random random(2);
  for (const bool interleaved : {false, true}) {
    Case<Route> call = ModelRoute(random, Models().back(), 9000, DType::kF32);
    call.options.losses = {.sequences = 2, .interleaved = interleaved};
    EXPECT_TRUE(Matches(call, {.launches = 2}));
    const Result first = Get(call);
    const Result second = Get(call);
    for (const char* loss : {"balance_loss", "z_loss"}) EXPECT_EQ(first[loss][0], second[loss][0]);
  }
}

// The loss has the inverse square of the counts' total as a factor, which F32 cannot hold here.
TEST_P(LossesTest, TheBalanceGradientGoesInverselyWithCountsOfAnySize) {
  const auto gradient = [&](double scale) {
    return Get(Case<RouteGradient>{
        {.router = {.top_k = 1}, .losses = LossOptions()},
        {{"logits", F32({1, 3}, {0, 1, 2})},
         {"ids", I32({1, 1}, {2})},
         {"grad_balance_loss", F32({1}, {1})},
         {"total_counts", F32({1, 3}, {4 * scale, scale, 2 * scale})}}})["grad_logits"];
  };
  const HostTensor plain = gradient(1);
  for (const double scale : {0x1p-80, 0x1p80}) {
    const HostTensor scaled = gradient(scale);
    for (int e = 0; e < 3; ++e) EXPECT_NEAR(scaled[e] * scale / plain[e], 1, 1e-4) << scale;
  }
}

TEST_P(LossesTest, ABadTotalCountIsAFault) {
  for (const double bad : {-1.0, kInf}) {
    const Case<Route> call{
        {.router = {.top_k = 1}, .losses = LossOptions()},
        {{"logits", F32({1, 3}, {0, 1, 2})}, {"total_counts", F32({1, 3}, {4, bad, 2})}}};
    EXPECT_TRUE(Matches(call));
    EXPECT_EQ(Get(call).status, EncodeFault(Fault::kBadTotal, 1));
  }
}

}  // namespace
}  // namespace moed::test
