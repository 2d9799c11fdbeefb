// Each op through gRPC against its reference, and the forms that tensors can take.
#include <cstring>

#include "absl/strings/str_replace.h"
#include "moed/tests/reference/random.h"
#include "moed/tests/server/fixture.h"
#include "moed/v1/ops.pb.h"

namespace moed::test {
namespace {

using reference::HostTensor;
using reference::Load;
using reference::Random;

// With these, calls are mapped, moved and copied in turn.
constexpr std::array kEachPlacement = {3, 150, 2500};

class Ops : public ServerTest {
 protected:
  // Compares the whole response with `expected`, in protobuf's text format.
  void ExpectResponse(const OpCase& call, const std::string& expected) {
    const absl::StatusOr<MessagePointer> response = Respond(connection(), call);
    ASSERT_OK(response.status()) << call.ToString();
    const MessagePointer parsed((*response)->New());
    ASSERT_OK(MergeText(expected, *parsed));
    EXPECT_EQ(OneLine(**response), OneLine(*parsed)) << call.ToString();
  }
};

TEST_P(Ops, MatchTheReference) {
  for (const int tokens : {0, 1, 2, 16, 129, 1024}) {
    for (const OpCase& call : EachOp(tokens, 160, tokens)) EXPECT_OK(Check(call));
  }
}

TEST_P(Ops, MatchTheReferenceOnLargeBatches) {
  for (const int tokens : {4096, 16384}) {
    for (const OpCase& call : EachOp(tokens, 32, tokens)) EXPECT_OK(Check(call));
  }
}

TEST_P(Ops, MatchTheReferenceOnWideAndOddRows) {
  for (const int width : {1, 46, 1368, 7168}) {
    for (const OpCase& call : EachOp(21, width, width)) EXPECT_OK(Check(call));
  }
}

TEST_P(Ops, RouteAndDispatchTakeEveryInputAndGiveEveryOutput) {
  for (const int tokens : kEachPlacement) {
    OpCase call = EveryInputAndOutput(tokens);
    EXPECT_OK(Check(call));
    call.method = "Route";
    call.text = absl::StrReplaceAll(
        call.text, {{R"(, "y", "row_weights", "row_scales")", ""}, {"transpose_scales: true", ""}});
    call.inputs.erase("x");
    call.inputs.erase("x_scales");
    EXPECT_OK(Check(call));
  }
}

TEST_P(Ops, PlanAndPermuteTakeEachFormOfChoices) {
  for (const int tokens : kEachPlacement) {
    const reference::Tensors routed =
        Answer(RouteCase(tokens, 1, R"(want: ["ids", "packed", "mask"])"));
    const std::string text =
        std::string(kEveryPlanOutput) + "layout { num_experts: 256 align: 8 ranks: 4 }";
    for (const auto& choices : routed) {
      EXPECT_OK(Check({"Plan", text, {choices}}));
      EXPECT_OK(Check({"Permute",
                       text + R"( want: "y")",
                       {choices, {"x", Random(2).AnyBits(DType::kI16, {tokens, 5})}}}));
    }
  }
}

TEST_P(Ops, PermuteFollowsAnEarlierPlan) {
  const OpCase first = PermuteCase(40, 64, 1);
  reference::Tensors planned = Answer(first);
  const OpCase second{"Permute",
                      "quantization { scale_layout: SCALE_LAYOUT_TRANSPOSED group_size: 32 }",
                      {{"x", first.inputs.at("x")},
                       {"slot_rows", planned["slot_rows"]},
                       {"row_tokens", planned["row_tokens"]},
                       {"num_rows", planned["num_rows"]}}};
  EXPECT_OK(Check(second));
}

TEST_P(Ops, OptionalInputsReachTheOtherOps) {
  Random random(1);
  const HostTensor x = random.Normal(DType::kF16, {5, 64});
  const HostTensor ids = random.Ids(DType::kI64, 5, 2, 5, Load::kEven);
  const HostTensor five = random.Uniform(DType::kF32, {5}, 0.5, 2);
  const std::string per_expert = "quantization { scaling: SCALING_PER_EXPERT hadamard: 32 }";
  EXPECT_OK(Check({"Quantize", per_expert, {{"x", x}, {"ids", ids}, {"scales", five}}}));
  EXPECT_OK(Check({"Permute",
                   per_expert + " layout { num_experts: 5 rows: 16 }",
                   {{"x", x}, {"ids", ids}, {"scales", five}}}));
  EXPECT_OK(Check({"Unpermute",
                   "x_dtype: DTYPE_F32",
                   {{"y", x}, {"slot_rows", ids}, {"residual", x}, {"residual_weights", five}}}));
}

TEST_P(Ops, RowsAreTrimmedWhenNumRowsIsNotWanted) {
  EXPECT_OK(Check(PermuteCase(9, 64, 1, R"(want: "y")")));
  EXPECT_OK(Check(PermuteCase(9, 64, 1, R"(want: "row_scales" quantization {
      group_size: 8 power_of_two: true scale_layout: SCALE_LAYOUT_TRANSPOSED_UE8M0 })")));
}

TEST_P(Ops, ReadableRequestsGetReadableAnswers) {
  ExpectResponse({"Route", R"(router { top_k: 2 renormalize: true } ids_dtype: DTYPE_I64
                              logits { shape: [1, 4] floats: [-9, 3, 0, 3] }
                              want: ["ids", "weights", "mask"])"},
                 R"(ids { shape: [1, 2] dtype: DTYPE_I64 ints: [1, 3] }
                    weights { shape: [1, 2] dtype: DTYPE_F32 floats: [0.5, 0.5] }
                    mask { shape: [1, 4] dtype: DTYPE_BOOL ints: [0, 1, 0, 1] })");
  ExpectResponse({"Quantize", R"(quantization { scaling: SCALING_STATIC }
                                 x { shape: [1, 3] dtype: DTYPE_BF16 floats: [1, -35, 9000] }
                                 scales { shape: 1 dtype: DTYPE_F32 ints: 2 })"},
                 "y { shape: [1, 3] dtype: DTYPE_F8_E4M3 floats: [0.5, -18, 448] }");
}

TEST_P(Ops, OneTensorInDataMakesTheAnswerBytes) {
  ExpectResponse({"SortChunks", R"(x { shape: [2, 1] dtype: DTYPE_U8 data: "ab" } want: "y"
                                   sizes { shape: 2 ints: [1, 1] } order { shape: 2 ints: [1, 0] })"},
                 R"(y { shape: [2, 1] dtype: DTYPE_U8 data: "ba" })");
}

TEST_P(Ops, AValueTooWideToBeReadableComesAsBytes) {
  ExpectResponse({"SortChunks", R"(x { shape: [1, 1] dtype: DTYPE_I64 floats: 4294967296 }
                                   sizes { shape: 1 ints: 1 } order { shape: 1 ints: 0 })"},
                 R"(y { shape: [1, 1] dtype: DTYPE_I64 data: "\0\0\0\0\1\0\0\0" }
                    slot_rows { shape: [1, 1] dtype: DTYPE_I32 ints: 0 })");
}

TEST_P(Ops, EmptyTensorsNeedNoDtype) {
  ExpectResponse({"Permute", R"(layout { num_experts: 2 } want: "y"
                                x { shape: [0, 4] } ids { shape: [0, 2] })"},
                 "y { shape: [0, 4] dtype: DTYPE_F32 }");
}

TEST_P(Ops, TimingComesOnRequest) {
  const absl::StatusOr<MessagePointer> response =
      Respond(connection(), RouteCase(16, 1, "timed: true"));
  ASSERT_OK(response.status());
  const v1::Timing& timing = static_cast<const v1::RouteResponse&>(**response).timing();
  EXPECT_GT(timing.compute_us(), 0);
  EXPECT_GE(timing.total_us(), timing.compute_us() + timing.queue_us());
}

TEST_P(Ops, QuantizeToBlocksAndAfterAnyActivation) {
  Random random(1);
  const HostTensor x = random.Normal(DType::kBF16, {5, 128});
  for (const std::string options :
       {"format: FORMAT_MXFP8", "format: FORMAT_MXFP4", "format: FORMAT_NVFP4", "hadamard: 128",
        "activation: ACTIVATION_SWIGLU_OAI limit: 1 interleaved: true"}) {
    EXPECT_OK(Check({"Quantize", "quantization { " + options + " }", {{"x", x}}})) << options;
  }
  EXPECT_OK(Check({"Dispatch",
                   R"(router { top_k: 2 } layout { align: 128 }
                      quantization { format: FORMAT_NVFP4 scale_layout: SCALE_LAYOUT_SWIZZLED })",
                   {{"x", x},
                    {"logits", random.Normal(DType::kF32, {5, 16})},
                    {"scales", random.Uniform(DType::kF32, {16}, 0.01, 1)}}}));
}

TEST_P(Ops, RouteGivesLosses) {
  Random random(2);
  OpCase call = RouteCase(12, 1, "losses { sequences: 3 interleaved: true }");
  EXPECT_OK(Check(call));
  call.inputs["total_counts"] = random.Uniform(DType::kI64, {3, 256}, 0, 9);
  call.inputs["padding_mask"] = random.Uniform(DType::kBool, {12}, 0, 1);
  // A repeated call is captured, and then replayed.
  for (int repeat = 0; repeat < 3; ++repeat) EXPECT_OK(Check(call));
}

MOED_TEST_ON(Ops, "cpu", "fake", "cuda");

using ReadableBlocks = Ops;

TEST_P(ReadableBlocks, HaveBytesForPairsAndFloatsForScales) {
  std::string values = "24, -2, 4, 12";
  for (int i = 4; i < 32; ++i) values += ", 0";
  ExpectResponse({"Quantize", "quantization { format: FORMAT_MXFP4 } x { shape: [1, 32] floats: [" +
                                  values + "] }"},
                 R"(y { shape: [1, 16] dtype: DTYPE_F4_E2M1_X2
                        ints: [0x97, 0x52, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0] }
                    scales { shape: [1, 1] dtype: DTYPE_F8_E8M0 floats: 4 })");
}

MOED_TEST_ON(ReadableBlocks, "cpu");

using FullBatch = ServerTest;

// Too large for the reference, so each row is compared with the token that it should hold.
TEST_P(FullBatch, LargePermuteFitsTheDefaultLimits) {
  constexpr int kTokens = 16384;
  constexpr int kWidth = 7168;
  constexpr size_t kRowBytes = size_t{2} * kWidth;
  Random random(1);
  OpCase call{"Permute",
              R"(layout { num_experts: 256 } want: ["y", "slot_rows"])",
              {{"ids", random.Ids(DType::kI32, kTokens, 8, 256, Load::kEven)}}};
  std::string& x = (call.inputs["x"] = HostTensor(DType::kBF16, {kTokens, kWidth})).bytes();
  for (uint64_t at = 0; at < x.size(); at += sizeof(at)) std::memcpy(&x[at], &at, sizeof(at));

  const absl::StatusOr<MessagePointer> message = Respond(connection(), call);
  ASSERT_OK(message.status());
  const auto& response = static_cast<const v1::PermuteResponse&>(**message);
  ASSERT_EQ(response.y().data().size(), kRowBytes * kTokens * 8);
  const Tensor slot_rows(response.slot_rows().data().data(), DType::kI32, {kTokens, 8});
  for (int64_t slot = 0; slot < slot_rows.shape.elements(); ++slot) {
    const int64_t row = reference::IndexAt(slot_rows, slot);
    ASSERT_EQ(
        response.y().data().compare(row * kRowBytes, kRowBytes, x, slot / 8 * kRowBytes, kRowBytes),
        0)
        << "slot " << slot << ", row " << row;
  }
}

MOED_TEST_ON(FullBatch, "cpu", "cuda");

}  // namespace
}  // namespace moed::test
