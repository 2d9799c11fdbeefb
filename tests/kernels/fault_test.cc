// Errors that only the device can see. The reference says what the skipped item leaves behind.
#include <cmath>

#include "moed/tests/kernels/harness/fixture.h"

namespace moed::test {
namespace {

MOED_DEVICE_SUITE(FaultTest);

template <class Op>
testing::AssertionResult Reports(Device& device, const Case<Op>& call, Fault fault, int64_t index,
                                 const std::string& field) {
  const absl::Status verified = Verify(device, call, {});
  if (!verified.ok()) return Ok(verified);
  const StatusWord word = Execute(device, call, {})->status;
  const absl::Status status = FaultStatus(word);
  const std::string message(status.message());
  if (word == EncodeFault(fault, index) && absl::IsInvalidArgument(status) &&
      message.starts_with(field + ": ") && message.find(std::to_string(index)) != message.npos) {
    return testing::AssertionSuccess();
  }
  return testing::AssertionFailure() << "it reports " << status;
}

Case<SortChunks> Chunks(const Values& sizes, const Values& order) {
  return {{},
          {{"x", F32({4, 1}, {1, 2, 3, 4})},
           {"sizes", HostTensor::Of(DType::kI64, {std::ssize(sizes)}, sizes)},
           {"order", HostTensor::Of(DType::kI64, {std::ssize(order)}, order)}}};
}

// Every input that an op needs to move two tokens to or from four rows.
Tensors Moves(const Values& slot_rows) {
  const HostTensor tokens = Bf16({2, 2}, {1, 2, 3, 4});
  const HostTensor rows = Bf16({4, 2}, {1, 2, 3, 4, 5, 6, 7, 8});
  return {{"slot_rows", HostTensor::Of(DType::kI64, {2, 2}, slot_rows)},
          {"weights", F32({2, 2}, {1, 2, 3, 4})},
          {"x", tokens},
          {"grad_x", tokens},
          {"y", rows},
          {"grad_y", rows}};
}

// Values just outside [-1, size), and some whose low bits are inside.
void SprinkleOutside(Random& random, HostTensor& indices, double size) {
  const double huge = indices.dtype() == DType::kI64 ? 0x1p32 : 0x1p30;
  random.Sprinkle(indices, random.LogInt(1, indices.size() + 1), {-2, size, huge, -huge});
}

TEST_P(FaultTest, BadSizesOrOrderMoveNoRow) {
  EXPECT_TRUE(Reports(device(), Chunks({4, -1, 1}, {0, 1, 2}), Fault::kBadSize, 1, "sizes"));
  EXPECT_TRUE(Reports(device(), Chunks({4, 0, 0x1p32}, {0, 0, 0}), Fault::kBadSize, 2, "sizes"));
  EXPECT_TRUE(Reports(device(), Chunks({4, 3}, {0, 0}), Fault::kSizesSum, 7, "sizes"));
  EXPECT_TRUE(Reports(device(), Chunks({}, {}), Fault::kSizesSum, 0, "sizes"));
  EXPECT_TRUE(Reports(device(), Chunks({1, 1, 2}, {1, 0, 1}), Fault::kBadOrder, 2, "order"));
  EXPECT_TRUE(Reports(device(), Chunks({1, 3}, {0, 0x1p32 + 1}), Fault::kBadOrder, 1, "order"));
  EXPECT_TRUE(Holds(Get(Chunks({1, 3}, {-1, 0}))["slot_rows"], {-1, -1, -1, -1}));
}

TEST_P(FaultTest, SizesWhoseSumWrapsAreCaught) {
  constexpr int kTokens = 65536;
  Random random(1);
  const Case<SortChunks> call{{},
                              {{"x", HostTensor(DType::kU8, {kTokens, 1})},
                               {"sizes", HostTensor::Filled(DType::kI32, {kTokens + 1}, kTokens)},
                               {"order", random.Permutation(DType::kI32, kTokens + 1)}}};
  EXPECT_TRUE(Reports(device(), call, Fault::kSizesSum, (int64_t{1} << 32) + kTokens, "sizes"));
}

TEST_P(FaultTest, ABadReplicaCountsOnlyWhenUsed) {
  Case<Route> call{
      {.router = {.top_k = 1}, .layout = LayoutOptions{.num_experts = 3}},
      {{"logits", F32({3, 2}, {0, 1, 0, 1, 0, 1})}, {"replicas", I32({2, 2}, {99, 99, 2, 3})}}};
  EXPECT_TRUE(Reports(device(), call, Fault::kBadReplica, 3, "replicas"));
  EXPECT_TRUE(Holds(Get(call)["ids"], {2, -1, 2}));
}

TEST_P(FaultTest, ABadExpertMapCountsOnlyWhenUsed) {
  for (const double bad : {-2, 2}) {
    const Case<Plan> call{
        {{.num_experts = 4, .local_experts = 2}},
        {{"ids", I32({1, 3}, {3, 2, 1})}, {"expert_map", I32({4}, {9, 0, bad, 9})}}};
    EXPECT_TRUE(Reports(device(), call, Fault::kBadExpertMap, 2, "expert_map"));
    EXPECT_TRUE(Holds(Get(call)["slot_rows"], {-1, -1, 0}));
  }
}

TEST_P(FaultTest, TooFewRowsSaysHowManyAreNeeded) {
  Case<Permute> call{{{}, {.num_experts = 2, .align = 4, .rows = 4}},
                     {{"x", F32({2, 1}, {1, 2})}, {"ids", I32({2, 1}, {1, 0})}}};
  EXPECT_TRUE(Reports(device(), call, Fault::kTooFewRows, 8, "layout.rows"));
  EXPECT_TRUE(Holds(Get(call)["y"], {2, 0, 0, 0}));
  const Case<Plan> masked{{{.num_experts = 3, .max_choices = 2}},
                          {{"mask", HostTensor::Filled(DType::kBool, {2, 3}, 1)}}};
  EXPECT_TRUE(Reports(device(), masked, Fault::kTooFewRows, 6, "layout.rows"));
}

TEST_P(FaultTest, ARowOutOfRangeIsSkipped) {
  for (const double bad : {-2.0, 4.0, 0x1p32}) {
    const Tensors in = Moves({3, bad, 0, bad});
    Case<Permute> permute{{{}, {.rows = 4}}, in};
    EXPECT_TRUE(Reports(device(), permute, Fault::kBadRow, 1, "slot_rows"));
    permute.options.quantization = QuantizationOptions();
    EXPECT_TRUE(Reports(device(), permute, Fault::kBadRow, 1, "slot_rows"));
    EXPECT_TRUE(Reports(device(), Case<Unpermute>{{}, in}, Fault::kBadRow, 1, "slot_rows"));
    EXPECT_TRUE(
        Reports(device(), Case<PermuteGradient>{{true}, in}, Fault::kBadRow, 1, "slot_rows"));
    EXPECT_TRUE(Reports(device(), Case<UnpermuteGradient>{{}, in}, Fault::kBadRow, 1, "slot_rows"));
    EXPECT_TRUE(Holds(Get(Case<Unpermute>{{}, in})["x"], {7, 8, 3, 6}));
  }
}

// Which token a row that two slots name then holds is left open, so here both are the same.
TEST_P(FaultTest, ARowNamedTwiceIsAMismatch) {
  for (const Values& slot_rows : {Values{2, 2, 0, 1}, {0, 2, 2, 1}}) {
    Tensors in = Moves(slot_rows);
    in["x"] = in["grad_x"] = Bf16({2, 2}, {1, 2, 1, 2});
    in.erase("weights");
    EXPECT_TRUE(Reports(device(), Case<Permute>{{{}, {.rows = 4}}, in}, Fault::kPlanMismatch, 2,
                        "slot_rows"));
    EXPECT_TRUE(
        Reports(device(), Case<UnpermuteGradient>{{}, in}, Fault::kPlanMismatch, 2, "slot_rows"));
  }
}

TEST_P(FaultTest, RowTokensThatDisagreeAreAMismatch) {
  for (const auto& [row_tokens, row] : {std::pair(Values{1, 1, -1, 1}, 3),
                                        {{1, 1, 0, 0}, 2},
                                        {{1, 1, 1 << 30, 0}, 2},
                                        {{1, 2, -1, 0}, 1}}) {
    Case<Permute> call{{}, Moves({3, -1, 0, 1})};
    call.in["row_tokens"] = I32({4}, row_tokens);
    EXPECT_TRUE(Reports(device(), call, Fault::kPlanMismatch, row, "slot_rows"));
    call.options.quantization = QuantizationOptions();
    EXPECT_TRUE(Reports(device(), call, Fault::kPlanMismatch, row, "slot_rows"));
  }
}

TEST_P(FaultTest, ABadCountLeavesItsExpertNoRows) {
  for (const double bad : {-1, 3}) {
    Case<Quantize> call{{}, {{"x", Bf16({4, 16}, Values(64, 1))}, {"counts", I32({2}, {1, bad})}}};
    EXPECT_TRUE(Reports(device(), call, Fault::kBadCount, 1, "counts"));
    call.options.skip_padding = true;
    EXPECT_EQ(Get(call).status, EncodeFault(Fault::kBadCount, 1));
  }
}

TEST_P(FaultTest, ABadScaleCountsOnlyWhenUsedAndGivesAZeroRow) {
  for (const double bad : Values{0, -1, NAN, INFINITY}) {
    const Tensors in = {{"x", F32({2, 1}, {4, 8})},
                        {"ids", I32({2, 1}, {2, 1})},
                        {"scales", F32({3}, {bad, 2, bad})}};
    const QuantizationOptions per_expert{.scaling = Scaling::kPerExpert};
    Case<Quantize> call{{per_expert}, in};
    EXPECT_TRUE(Reports(device(), call, Fault::kBadScale, 2, "scales"));
    EXPECT_TRUE(Holds(Get(call)["y"], {0, 4}));
    const Case<Permute> permute{{{.quantization = per_expert}, {.num_experts = 3}}, in};
    EXPECT_TRUE(Reports(device(), permute, Fault::kBadScale, 2, "scales"));
    call.options.quantization.scaling = Scaling::kStatic;
    call.in["scales"] = F32({1}, {bad});
    EXPECT_TRUE(Reports(device(), call, Fault::kBadScale, 0, "scales"));
  }
}

TEST_P(FaultTest, OfManyBadRowsTheFirstIsReported) {
  VerifyRounds(40, [](Random& random) {
    Case<Unpermute> call = RandomUnpermute(random);
    SprinkleOutside(random, call.in["slot_rows"], call.in["y"].shape()[0]);
    return call;
  });
}

TEST_P(FaultTest, OfManyFaultsInAPlanTheFirstIsReported) {
  VerifyRounds(60, [](Random& random) {
    Case<Plan> call = RandomPlan(random, 0, random.Pick({500, 30000}));
    LayoutOptions& layout = call.options.layout;
    layout.truncate = false;
    layout.rows = RoundUp(random.LogInt(0, 5000), layout.align);
    if (call.in.contains("expert_map")) {
      SprinkleOutside(random, call.in["expert_map"], layout.local_experts.value_or(0));
    }
    return call;
  });
}

TEST_P(FaultTest, OfManyBadChunksTheFirstIsReported) {
  VerifyRounds(40, [](Random& random) {
    Case<SortChunks> call = RandomSortChunks(random);
    const int chunks = call.in["order"].size();
    if (random.OneIn(3)) SprinkleOutside(random, call.in["sizes"], call.in["x"].shape()[0] + 1);
    if (random.OneIn(3)) SprinkleOutside(random, call.in["order"], chunks);
    random.Sprinkle(call.in["order"], chunks / 4 + 1, {0, 1});
    return call;
  });
}

TEST_P(FaultTest, AFaultIsReturnedWithoutAStatusWord) {
  const Case<Unpermute> bad{{}, Moves({3, 9, 0, -1})};
  // On a GPU, the fault of the first of Execute's two runs is returned by the second.
  const absl::Status status = Execute(device(), bad, {.status_word = false}).status();
  EXPECT_TRUE(absl::IsInvalidArgument(status)) << status;
  EXPECT_NE(absl::StrCat(status.message()).find("slot_rows: the value at flat index 1"),
            std::string::npos);
  EXPECT_TRUE(Matches(Case<Unpermute>{{}, Moves({3, 1, 0, -1})}, {.status_word = false}));
  EXPECT_TRUE(Ok(TakeCudaFault()));
}

}  // namespace
}  // namespace moed::test
