#include "moed/client/cpp/options.h"

#include "moed/client/cpp/client.h"
#include "moed/client/cpp/tensors.h"
#include "moed/tests/client/support.h"
#include "moed/v1/ops.pb.h"

namespace moed::client_tests {
namespace {

template <typename Request>
Request RequestFor(const std::string& model_type, const std::string& options = "{}") {
  Request request;
  const ModelOptions model = Value(ParseModelConfig(R"({"model_type": ")" + model_type + "\"}"));
  EXPECT_EQ(ApplyModel(model, request), absl::OkStatus());
  EXPECT_EQ(ApplyOptions(options, request), absl::OkStatus());
  return request;
}

TEST(Options, OverrideAModelFieldByField) {
  const auto request = RequestFor<v1::RouteRequest>(
      "deepseek_v3", R"({"router": {"renormalize": false, "groups": 0, "scale": 0},
                         "layout": {"align": 128}})");
  EXPECT_EQ(OneLine(request.router()), "top_k: 8 score: SCORE_SIGMOID top_groups: 4 scale: 0");
  EXPECT_EQ(OneLine(request.layout()), "num_experts: 256 align: 128");
}

TEST(Options, NullClearsAndAListReplaces) {
  auto request = RequestFor<v1::RouteRequest>(
      "deepseek_v3", R"({"layout": null, "router": {"scale": null}, "want": ["ids", "mask"]})");
  EXPECT_FALSE(request.has_layout());
  EXPECT_FALSE(request.router().has_scale());
  ASSERT_EQ(ApplyOptions(R"({"want": ["packed"]})", request), absl::OkStatus());
  EXPECT_THAT(request.want(), testing::ElementsAre("packed"));
}

TEST(Options, AnEmptyObjectSelectsTheDefaults) {
  EXPECT_TRUE(
      RequestFor<v1::PermuteRequest>("mixtral", R"({"quantization": {}})").has_quantization());
}

TEST(Options, TakeEverySpellingOfNamesAndEnums) {
  for (const std::string score : {R"("sqrt_softplus")", R"("SQRT_SOFTPLUS")", R"("sqrt-softplus")",
                                  R"("SCORE_SQRT_SOFTPLUS")", R"("score_sqrt_softplus")", "3"}) {
    EXPECT_EQ(RequestFor<v1::RouteRequest>("mixtral", R"({"router": {"score": )" + score + "}}")
                  .router()
                  .score(),
              v1::SCORE_SQRT_SOFTPLUS)
        << score;
  }
  const auto request = RequestFor<v1::DispatchRequest>("mixtral", R"({"idsDtype": "i64",
      "quantization": {"format": "fp8_e5m2", "scaleLayout": "transposed_ue8m0"}})");
  EXPECT_EQ(request.ids_dtype(), v1::DTYPE_I64);
  EXPECT_EQ(request.quantization().format(), v1::FORMAT_FP8_E5M2);
  EXPECT_EQ(request.quantization().scale_layout(), v1::SCALE_LAYOUT_TRANSPOSED_UE8M0);
}

TEST(Options, AModelFillsOnlyWhatTheRequestHas) {
  EXPECT_EQ(OneLine(RequestFor<v1::PlanRequest>("llama4")), "layout { num_experts: 16 }");
  EXPECT_TRUE(RequestFor<v1::DispatchRequest>("llama4").weigh_input());
  EXPECT_EQ(RequestFor<v1::UnpermuteRequest>("llama4").ByteSizeLong(), 0);
}

TEST(Options, AModelsBiasIsOwedUnlessTheIdsAreForced) {
  auto request = RequestFor<v1::RouteRequest>("deepseek_v3");
  const Scratch scratch;
  const Client client(scratch.Path("socket"));
  EXPECT_TRUE(IsInvalid(client.Route(request), "bias: is set but empty"));
  *request.mutable_bias() = F32Tensor({1}, {0});
  EXPECT_EQ(client.Route(request).status().code(), absl::StatusCode::kUnavailable);

  v1::RouteRequest forced;
  *forced.mutable_forced_ids() = I32Tensor({1, 1}, {0});
  EXPECT_EQ(ApplyModel({.inputs = {"bias"}}, forced), absl::OkStatus());
  EXPECT_FALSE(forced.has_bias());
}

TEST(Options, AnErrorNamesTheFieldAndWhatWasExpected) {
  for (const auto& [json, words] : std::map<std::string, std::string>{
           {"{", "not JSON"},
           {std::string(100000, '['), "not JSON"},
           {"[]", "expected a JSON object"},
           {R"({"top_k": 2})", "top_k: is not a field of RouteRequest, whose options are router,"},
           {R"({"router": {"k": 2}})", "router.k: is not a field of Router"},
           {R"({"router": 2})", "router: is 2, expected an object"},
           {R"({"router": {"score": "relu"}})", "expected one of softmax, sigmoid,"},
           {R"({"router": {"top_k": 2.5}})",
            "router.top_k: is 2.5, expected a value of type int32"},
           {R"({"router": {"top_k": 4294967298}})", "router.top_k: is 4294967298"},
           {R"({"router": {"top_k": [1, 2]}})", "router.top_k: is [1,2]"},
           {R"({"router": {"top_k": {}}})", "router.top_k: is {}"},
       }) {
    v1::RouteRequest request;
    EXPECT_TRUE(IsInvalid(ApplyOptions(json, request), words)) << json.substr(0, 100);
  }
}

}  // namespace
}  // namespace moed::client_tests
