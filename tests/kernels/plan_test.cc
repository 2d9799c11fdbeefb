#include <cmath>

#include "moed/tests/kernels/harness/fixture.h"

namespace moed::test {
namespace {

MOED_DEVICE_SUITE(PlanTest);

// Experts 0 to 3 are chosen 3, 0, 1 and 3 times. The last token names expert 3 twice.
Case<Plan> Example(const LayoutOptions& layout) {
  Case<Plan> call{{layout}, {{"ids", I32({4, 2}, {3, 0, 0, 2, -1, 0, 3, 3})}}};
  call.options.layout.num_experts = 4;
  return call;
}

TEST_P(PlanTest, MatchesWithFewSlots) {
  VerifyRounds(400, [](Random& random) { return RandomPlan(random, 0, 1100); });
}

TEST_P(PlanTest, MatchesWithThousandsOfSlots) {
  VerifyRounds(100, [](Random& random) { return RandomPlan(random, 1000, 20000); });
}

TEST_P(PlanTest, MatchesOnLargePlans) {
  VerifyRounds(16, [](Random& random) { return RandomPlan(random, 20000, 300000); });
}

TEST_P(PlanTest, MatchesAroundPowersOfTwo) {
  Random random(1);
  for (int power = 32; power <= 16384; power *= 2) {
    for (const int slots : {power - 1, power, power + 1}) {
      const Case<Plan> call{{{.num_experts = 40}},
                            {{"ids", random.Ids(DType::kI32, slots, 1, 40, Load::kSkewed)}}};
      ASSERT_TRUE(Matches(call, {.wanted = Wanted::kDefault}));
    }
  }
}

// Where CUDA changes kernels or block sizes, and where its narrow counters are fullest.
TEST_P(PlanTest, MatchesAtTheEdgesOfPlainLayouts) {
  Random random(4);
  for (const int edge : {128, 2048, 4096, 8192, 16384, 32768, 65536, 131072}) {
    for (const int slots : {edge, edge + 1}) {
      for (const int experts : {1, 257, 1024, 1025}) {
        HostTensor ids = random.Ids(random.IndexType(), slots, 1, experts, Load::kEven);
        random.Sprinkle(ids, random.Pick({1, 2, 50}), {experts - 1.0});
        if (random.OneIn(3)) random.Sprinkle(ids, 8, {-1, 1.0 * experts});
        const Case<Plan> call{{{.num_experts = experts, .align = random.Pick({1, 1, 3, 16})}},
                              {{"ids", ids}}};
        ASSERT_TRUE(Matches(call, {.wanted = Wanted::kDefault}));
      }
    }
  }
}

TEST_P(PlanTest, MatchesOnModelsUpToLargeBatches) {
  Random random(2);
  for (const Model& model : Models()) {
    for (const int tokens : {0, 1, 16, 128, 512, 4096, 16384}) {
      const Load load = random.Pick({Load::kEven, Load::kSkewed});
      const Case<Plan> call{
          {{.num_experts = model.experts, .align = random.Pick({1, 128})}},
          {{"ids", random.Ids(DType::kI32, tokens, model.router.top_k, model.experts, load)}}};
      ASSERT_TRUE(Matches(call, {.wanted = Wanted::kDefault})) << model.name;
    }
  }
}

TEST_P(PlanTest, MatchesOnALargePlanOfAMillionSlots) {
  Random random(3);
  const Case<Plan> call{{{.num_experts = 96, .align = 8}},
                        {{"ids", random.Ids(DType::kI32, 17000, 64, 96, Load::kEven)}}};
  EXPECT_TRUE(Matches(call, {.wanted = Wanted::kDefault}));
}

TEST_P(PlanTest, OrdersByExpertThenTokenThenSlot) {
  const Result got = Get(Example({.align = 2, .ranks = 2}));
  EXPECT_TRUE(Holds(got["counts"], {3, 0, 1, 3}));
  EXPECT_TRUE(Holds(got["offsets"], {0, 4, 4, 6, 10}));
  EXPECT_TRUE(Holds(got["ends"], {3, 4, 5, 9}));
  EXPECT_TRUE(Holds(got["num_rows"], {10}));
  EXPECT_TRUE(Holds(got["num_dropped"], {0}));
  EXPECT_TRUE(Holds(got["slot_rows"], {6, 0, 1, 4, -1, 2, 7, 8}));
  EXPECT_TRUE(Holds(got["row_tokens"], {0, 1, 2, -1, 1, -1, 0, 3, 3, -1, -1, -1}));
  EXPECT_TRUE(Holds(got["row_experts"], {0, 0, 0, -1, 2, -1, 3, 3, 3, -1, -1, -1}));
  EXPECT_TRUE(Holds(got["row_slots"], {1, 2, 5, 8, 3, 8, 0, 6, 7, 8, 8, 8}));
  EXPECT_TRUE(
      Holds(got["expert_rows"], {0, -1, -1, 6, 1, -1, 4, -1, 2, -1, -1, -1, -1, -1, -1, 7}));
  EXPECT_TRUE(Holds(got["tile_experts"], {0, 0, 2, 3, 3, -1}));
  EXPECT_TRUE(Holds(got["tile_limits"], {2, 3, 5, 8, 9, -1}));
  EXPECT_TRUE(Holds(got["num_tiles"], {5}));
  EXPECT_TRUE(Holds(got["rank_counts"], {3, 3}));
  EXPECT_TRUE(Holds(got["token_ranks"], {1, 1, 1, 1, 1, 0, 0, 1}));
}

TEST_P(PlanTest, OnlyLocalExpertsGetRows) {
  EXPECT_TRUE(Holds(Get(Example({.first_expert = 1, .expert_stride = 2}))["slot_rows"],
                    {0, -1, -1, -1, -1, -1, 1, 2}));
  Case<Plan> mapped = Example({.local_experts = 2});
  mapped.in["expert_map"] = I32({4}, {1, -1, 0, -1});
  EXPECT_TRUE(Holds(Get(mapped)["slot_rows"], {-1, 1, 2, 0, -1, 3, -1, -1}));
}

TEST_P(PlanTest, ACapacityDropsTheLastOrTheLightest) {
  Case<Plan> call = Example({.expert_capacity = 2});
  call.in["weights"] = F32({4, 2}, {NAN, 1, 1, 0, 9, 2, -5, -4});
  EXPECT_TRUE(Holds(Get(call)["slot_rows"], {3, 0, 1, 2, -1, -1, 4, -1}));
  call.options.layout.drop = Drop::kLightest;
  call.options.layout.pad_to_capacity = true;
  const Result got = Get(call);
  EXPECT_TRUE(Holds(got["slot_rows"], {-1, 0, -1, 4, -1, 1, 6, 7}));
  EXPECT_TRUE(Holds(got["offsets"], {0, 2, 4, 6, 8}));
  EXPECT_TRUE(Holds(got["num_dropped"], {2}));
}

TEST_P(PlanTest, TruncateDropsTheLastRows) {
  const Result got = Get(Example({.rows = 5, .truncate = true}));
  EXPECT_EQ(got.status, 0);
  EXPECT_TRUE(Holds(got["counts"], {3, 0, 1, 1}));
  EXPECT_TRUE(Holds(got["slot_rows"], {4, 0, 1, 3, -1, 2, -1, -1}));
  EXPECT_TRUE(Holds(got["num_dropped"], {2}));
}

TEST_P(PlanTest, AMergedDuplicateIsNotADrop) {
  const Result got = Get(Example({.merge_duplicates = true}));
  EXPECT_TRUE(Holds(got["slot_rows"], {4, 0, 1, 3, -1, 2, 5, -1}));
  EXPECT_TRUE(Holds(got["num_dropped"], {0}));
}

TEST_P(PlanTest, InAMaskSlotKIsExpertK) {
  const Case<Plan> call{{{.num_experts = 3, .rows = 4}},
                        {{"mask", HostTensor::Of(DType::kBool, {2, 3}, {0, 1, 1, 1, 1, 0})}}};
  EXPECT_TRUE(Holds(Get(call)["slot_rows"], {-1, 1, 3, 0, 2, -1}));
}

TEST_P(PlanTest, TrimKeepsTheRowsInUse) {
  ForRounds(40, [&](Random& random) {
    const Case<Plan> call = RandomPlan(random, 0, 300);
    Result got = Get(call);
    Plan::Outputs outputs = *Plan::Describe(call.options, call.inputs());
    Plan::Trim(call.options, got["num_rows"].Index(0), outputs);
    Plan::Outputs::Visit(outputs, [&](const char* name, const Tensor& tensor, Role) {
      if (tensor)
        got.out[name] = got[name].Rows(0, std::min(tensor.shape[0], got[name].shape()[0]));
    });
    return reference::Compare(
        reference::Compute(call.options, call.inputs(), reference::Rows::kTrimmed), got.out);
  });
}

}  // namespace
}  // namespace moed::test
