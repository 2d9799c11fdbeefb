#include "moed/tests/kernels/harness/expert_cases.h"
#include "moed/tests/kernels/harness/fixture.h"

namespace moed::test {
namespace {

MOED_DEVICE_SUITE(ForwardTest);

TEST_P(ForwardTest, Matches) { VerifyRounds(300, RandomForward); }

// Makes the call's experts a part of a larger layer's, or sometimes none of them. The map also has
// values that name no place.
Case<Forward> RandomShard(Random& random) {
  Case<Forward> call = RandomForward(random);
  const int places = static_cast<int>(call.in["gate"].shape()[0]);
  HostTensor& map = call.in["expert_map"] = random.Permutation(DType::kI32, places);
  random.Sprinkle(map, 3, {-1, -1, -7, 5000});
  if (random.OneIn(4)) {
    std::erase_if(call.in, [](const auto& named) {
      return named.first.starts_with("gate_up") || named.first.starts_with("down");
    });
  }
  return call;
}

TEST_P(ForwardTest, MatchesOnAShard) { VerifyRounds(100, RandomShard); }

TEST_P(ForwardTest, MatchesWhereTheGateIsLong) {
  Random random(1);
  for (const int tokens : {1, 3, 70, 257}) {
    for (const DType dtype : {DType::kBF16, DType::kF16, DType::kF32}) {
      EXPECT_TRUE(Matches(MakeForward(random, dtype, dtype, {tokens, 1, 33, 2056, 1}, {})));
    }
  }
}

TEST_P(ForwardTest, ATokenDoesNotDependOnItsBatch) {
  constexpr int kTokens = Forward::kMaxInvariantTokens;
  Random random(2);
  for (const DType dtype : {DType::kBF16, DType::kF32}) {
    Case<Forward> call = MakeForward(random, DType::kBF16, dtype, {kTokens, 4, 32, 2304, 8},
                                     {.router = {.renormalize = true}});
    call.in["x"] = random.Normal(dtype, {kTokens, 2304});
    call.in["gate"] = random.Normal(DType::kBF16, {32, 2304}, 0.02);
    call.in["shared_gate"] = random.Normal(DType::kBF16, {1, 2304}, 0.02);
    AddExpertWeights(random, "shared_", DType::kBF16, {}, {0, 0, 1, 2304, 16}, call.in);
    const Result whole = Get(call);
    const HostTensor x = call.in["x"];
    for (const int tokens : {1, 19, 100}) {
      call.in["x"] = x.Rows(77, tokens);
      const Result part = Get(call);
      for (const char* name : {"x", "ids", "weights"}) {
        EXPECT_TRUE(part[name] == whole[name].Rows(77, tokens)) << name << " " << tokens;
      }
    }
  }
}

// The logits are 1 and 1 + 2^-13, which are one value in either 16-bit format.
TEST_P(ForwardTest, TheGatesLogitsAreNotRounded) {
  Random random(3);
  for (const int tokens : {1, Forward::kMaxInvariantTokens + 1}) {
    Case<Forward> call = MakeForward(random, DType::kBF16, DType::kBF16, {tokens, 1, 2, 2, 8}, {});
    call.in["x"] = HostTensor::Filled(DType::kBF16, {tokens, 2}, 1);
    call.in["gate"] = Bf16({2, 2}, {1, 0, 1, 0x1p-13});
    EXPECT_TRUE(Holds(Get(call)["ids"], Values(tokens, 1)));
  }
}

TEST_P(ForwardTest, TheSharedExpertIsAddedOnceAndIsNotScaled) {
  Case<Forward> call{{.layer = {.router = {.top_k = 1, .scale = 2.5F},
                                .experts = {ExpertActivation::kReluSquared},
                                .shared = {ExpertActivation::kReluSquared}}},
                     {{"x", F32({1, 1}, {2})},
                      {"gate", F32({1, 1}, {1})},
                      {"gate_up", F32({1, 1, 1}, {1})},
                      {"down", F32({1, 1, 1}, {1})},
                      {"shared_gate_up", F32({1, 1, 1}, {1})},
                      {"shared_down", F32({1, 1, 1}, {100})}}};
  EXPECT_TRUE(Holds(Get(call)["x"], {410}));
  call.in["shared_gate"] = F32({1, 1}, {0});
  EXPECT_TRUE(Holds(Get(call)["x"], {210}));
  call.options.routed_only = true;
  EXPECT_TRUE(Holds(Get(call)["x"], {10}));
}

}  // namespace
}  // namespace moed::test
