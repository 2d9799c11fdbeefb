// Forward, on a server that has loaded a model.
#include <cstring>
#include <thread>

#include "absl/strings/str_cat.h"
#include "moed/tests/reference/answer.h"
#include "moed/tests/reference/random.h"
#include "moed/tests/server/fixture.h"
#include "moed/tests/server/layer_cases.h"
#include "moed/v1/moe.pb.h"

namespace moed::test {
namespace {

using absl::StatusCode;
using reference::HostTensor;
using reference::Tensors;

class Layers : public ServerTest {
 protected:
  HostTensor AnswerX(const OpCase& call) const { return Answer(call)["x"]; }
};

TEST_P(Layers, EachCheckpointGivesTransformersAnswer) {
  for (const LayerCase& layer : kLayerCases) {
    ASSERT_NO_FATAL_FAILURE(Serve({layer.model()})) << layer.name;
    const HostTensor got = AnswerX(layer.Call());
    EXPECT_EQ(got.dtype(), DType::kBF16);
    EXPECT_LT(RelativeError(got, layer.want()), layer.tolerance) << layer.name;
    const HostTensor wide = AnswerX(layer.Call("x_dtype: DTYPE_F32"));
    EXPECT_EQ(wide.dtype(), DType::kF32);
    EXPECT_LT(RelativeError(wide, layer.want()), layer.tolerance) << layer.name;
    EXPECT_EQ(AnswerX(layer.Call()), got) << layer.name;
  }
}

TEST_P(Layers, BuffersAndSharedMemoryGiveTheBitsOfInlineTensors) {
  ASSERT_NO_FATAL_FAILURE(Serve({kQwen.model()}));
  const OpCase gated = kQwen.Call(R"(want: ["x", "ids", "weights"])");
  Tensors chosen = Answer(gated);
  OpCase given = kQwen.Call();
  given.inputs["ids"] = chosen["ids"];
  given.inputs["weights"] = chosen["weights"];
  constexpr size_t kBytes = 1 << 20;
  const SharedObject shared(kBytes);
  for (const std::string& handle :
       {buffers().NewHandle(kBytes), buffers().ImportedHandle(shared.Region())}) {
    for (int turn = 0; turn < 3; ++turn) {
      EXPECT_OK(buffers().RunWithin(handle, gated, chosen));
      EXPECT_OK(buffers().RunWithin(handle, given, Answer(given)));
    }
  }
}

TEST_P(Layers, AStreamCarriesThemBesideFailures) {
  ASSERT_NO_FATAL_FAILURE(Serve({kQwen.model()}));
  v1::ExchangeRequest request;
  request.mutable_forward()->CopyFrom(*RequestOf(kQwen.Call("timed: true")).value());
  Exchange stream(unix_connection());
  for (const int layer : {2, 1}) {
    request.mutable_forward()->set_layer(layer);
    ASSERT_TRUE(stream.Send(request.SerializeAsString()));
  }
  v1::ExchangeResponse response;
  ASSERT_TRUE(stream.Receive(response));
  EXPECT_EQ(response.error().code(), static_cast<int>(StatusCode::kInvalidArgument));
  ASSERT_TRUE(stream.Receive(response));
  EXPECT_EQ(response.forward().x().data(), AnswerX(kQwen.Call()).bytes());
  EXPECT_GT(response.forward().timing().compute_us(), 0);
}

TEST_P(Layers, GivenChoicesReplaceTheGate) {
  ASSERT_NO_FATAL_FAILURE(Serve({kQwen.model()}));
  Tensors chosen = Answer(kQwen.Call(R"(want: ["ids", "weights"])"));
  ASSERT_EQ(chosen.size(), 2);
  ASSERT_EQ(chosen["ids"].shape(), Shape({19, 4}));
  OpCase call = kQwen.Call();
  call.inputs.merge(chosen);
  EXPECT_EQ(AnswerX(call), AnswerX(kQwen.Call()));
  call.inputs["ids"] = HostTensor::Filled(DType::kI64, {19, 4}, 16);
  EXPECT_EQ(AnswerX(call).Values(), HostTensor(DType::kBF16, {19, 64}).Values());
}

TEST_P(Layers, ALayerWhoseGateMoedCannotRunNeedsChoices) {
  const MadeModel made{.foreign_gate = true};
  const Folder folder;
  ASSERT_NO_FATAL_FAILURE(Serve({made.WriteTo(folder.Path("model"))}));
  EXPECT_TRUE(Info().model().layers(1).needs_choices());
  OpCase call = made.Call(1, 3, 1);
  EXPECT_TRUE(
      Fails(StatusOf(call), StatusCode::kInvalidArgument,
            "ids: is missing: layer 1 of ernie4_5_moe needs ids and weights: moe_norm_min"));
  call.inputs["ids"] = HostTensor::Filled(DType::kI32, {3, 1}, 2);
  call.inputs["weights"] = HostTensor::Filled(DType::kF32, {3, 1}, 1);
  const HostTensor answer = AnswerX(call);
  ASSERT_NO_FATAL_FAILURE(Serve({MadeModel().WriteTo(folder.Path("gated"))}));
  EXPECT_EQ(AnswerX(call), answer);
}

TEST_P(Layers, RoutedOnlyLeavesOutExactlyTheSharedExpert) {
  ASSERT_NO_FATAL_FAILURE(Serve({kDeepSeek.model()}));
  HostTensor sum = AnswerX(kDeepSeek.Call("x_dtype: DTYPE_F32 routed_only: true"));
  EXPECT_GT(RelativeError(sum, kDeepSeek.want()), 0.1);
  OpCase no_choices = kDeepSeek.Call("x_dtype: DTYPE_F32");
  no_choices.inputs["ids"] = HostTensor::Filled(DType::kI32, {19, 1}, -1);
  no_choices.inputs["weights"] = HostTensor::Filled(DType::kF32, {19, 1}, 1);
  const HostTensor shared = AnswerX(no_choices);
  ASSERT_EQ(shared.shape(), sum.shape());
  for (int64_t i = 0; i < sum.size(); ++i) sum.Set(i, sum[i] + shared[i]);
  EXPECT_LT(RelativeError(sum, AnswerX(kDeepSeek.Call("x_dtype: DTYPE_F32"))), 1e-5);
}

TEST_P(Layers, NoTokensAndManyTokensAreAnswered) {
  ASSERT_NO_FATAL_FAILURE(Serve({kQwen.model()}));
  OpCase call = kQwen.Call();
  call.inputs["x"] = HostTensor(DType::kBF16, {0, 64});
  EXPECT_EQ(AnswerX(call).shape(), Shape({0, 64}));
  constexpr int kCopies = 150;  // which takes the copy engine both ways
  HostTensor& many = call.inputs["x"] = HostTensor(DType::kBF16, {int64_t{19} * kCopies, 64});
  const std::string once = kQwen.x().bytes();
  for (int i = 0; i < kCopies; ++i) many.bytes().replace(i * once.size(), once.size(), once);
  const HostTensor got = AnswerX(call);
  ASSERT_EQ(got.shape(), many.shape());
  EXPECT_LT(RelativeError(got.Rows(int64_t{19} * (kCopies - 1), 19), kQwen.want()),
            kQwen.tolerance);
}

TEST_P(Layers, InfoDescribesTheModel) {
  EXPECT_FALSE(Info().has_model());
  ASSERT_NO_FATAL_FAILURE(Serve({kDeepSeek.model()}));
  v1::Model model = Info().model();
  ASSERT_EQ(model.layers_size(), 1);
  constexpr uint64_t kFp8Weights = uint64_t{8 + 1} * 3 * 256 * 256;
  EXPECT_GT(model.weight_bytes(), kFp8Weights);
  EXPECT_LT(model.weight_bytes(), kFp8Weights * 11 / 10);
  EXPECT_EQ(model.layers(0).weight_bytes(), model.weight_bytes());
  EXPECT_OK(StatusOf(kDeepSeek.Call("fingerprint: \"" + model.fingerprint() + "\"")));
  EXPECT_FALSE(model.fingerprint().empty());
  EXPECT_FALSE(model.holding().empty());
  model.clear_fingerprint();
  model.clear_holding();
  model.clear_weight_bytes();
  model.mutable_layers(0)->clear_weight_bytes();
  EXPECT_EQ(
      OneLine(model),
      R"(type: "deepseek_v3" layers { index: 1 prefix: "model.layers.1.mlp" hidden_size: 256 )"
      R"(inner_size: 256 shared_inner_size: 256 num_experts: 8 top_k: 2 weight_format: "fp8" )"
      R"(experts: 0 experts: 1 experts: 2 experts: 3 experts: 4 experts: 5 experts: 6 experts: 7 )"
      R"(adds_shared: true expert_bytes: 196656 } moe_layers: 1 loaded: true shards: 1)");
}

TEST_P(Layers, ServersThatSplitTheLayersAgreeWithOneThatHasAll) {
  const MadeModel made{.layers = 5};
  const Folder folder;
  const std::string path = made.WriteTo(folder.Path("model"));
  ASSERT_NO_FATAL_FAILURE(Serve({path}));
  const v1::Model whole = Info().model();
  const HostTensor third = AnswerX(made.Call(3, 4, 1));
  EXPECT_NE(AnswerX(made.Call(2, 4, 1)), third);

  ASSERT_NO_FATAL_FAILURE(Serve({path, 2, 3}));
  const v1::Model part = Info().model();
  EXPECT_EQ(part.fingerprint(), whole.fingerprint());
  EXPECT_EQ(part.weight_bytes() * 5, whole.weight_bytes() * 2);
  EXPECT_EQ(part.moe_layers_size(), 5);
  EXPECT_EQ(AnswerX(made.Call(3, 4, 1)), third);
  EXPECT_TRUE(Fails(StatusOf(made.Call(4, 4, 1)), StatusCode::kFailedPrecondition,
                    "layer: is 4, but this server's --layers gave it only 2-3"));
}

TEST_P(Layers, ABadCallIsRefusedByName) {
  EXPECT_TRUE(Fails(StatusOf(kDeepSeek.Call()), StatusCode::kFailedPrecondition,
                    "layer: this server has no model; start it with --model"));
  ASSERT_NO_FATAL_FAILURE(Serve({kDeepSeek.model()}));
  EXPECT_TRUE(Fails(StatusOf(kDeepSeek.Call(R"(fingerprint: "other\n")")),
                    StatusCode::kFailedPrecondition, R"(fingerprint: is "other\n", but)"));
  const HostTensor x = kDeepSeek.x();
  const HostTensor ids(DType::kI32, {19, 2});
  const HostTensor weights(DType::kF32, {19, 2});
  const std::vector<std::pair<OpCase, std::string>> cases = {
      {{"Forward", "", {{"x", x}}}, "layer: is missing"},
      {{"Forward", "layer: 0", {{"x", x}}},
       "layer: is 0, but the MoE layers of this deepseek_v3 checkpoint are 1"},
      {{"Forward", "layer: 2", {{"x", x}}}, "layer: is 2, but"},
      {{"Forward", "layer: -1", {{"x", x}}}, "layer: is -1, but"},
      {{"Forward", "layer: 1"}, "x: "},
      {{"Forward", "layer: 1", {{"x", HostTensor(DType::kBF16, {19, 255})}}}, "x: has 255 columns"},
      {{"Forward", "layer: 1", {{"x", HostTensor(DType::kI32, {19, 256})}}}, "x: "},
      {{"Forward", "layer: 1", {{"x", x}, {"ids", ids}}}, "weights: "},
      {{"Forward", "layer: 1", {{"x", x}, {"weights", weights}}}, "ids: "},
      {{"Forward", R"(layer: 1 want: "ids")", {{"x", x}, {"ids", ids}, {"weights", weights}}},
       "want: "},
      {kDeepSeek.Call("x_dtype: DTYPE_I8"), "x_dtype: "},
      {kDeepSeek.Call(R"(want: "gate")"), "want: "}};
  for (const auto& [call, start] : cases) {
    EXPECT_TRUE(Fails(StatusOf(call), StatusCode::kInvalidArgument, start)) << call.ToString();
  }
}

TEST_P(Layers, EachLayerOfADeepModelReplaysGraphsAtSizesThatItHasNotSeen) {
  const MadeModel made{.layers = 100};
  const Folder folder;
  const std::string path = made.WriteTo(folder.Path("model"));
  const auto answers = [&](std::initializer_list<int> sizes) {
    std::vector<HostTensor> all;
    for (const int tokens : sizes) {
      for (int layer = 0; layer < made.layers; ++layer) {
        all.push_back(AnswerX(made.Call(layer, tokens, /*seed=*/tokens)));
      }
    }
    return all;
  };
  ASSERT_NO_FATAL_FAILURE(Serve({path}, {.lanes = 1, .max_graphs = 0}));
  const std::vector<HostTensor> eager = answers({1, 5, 15, 19});
  ASSERT_NO_FATAL_FAILURE(Serve({path}));
  answers({1, 6, 13, 24});
  answers({1, 6, 16, 17});
  EXPECT_TRUE(answers({1, 5, 15, 19}) == eager);
  const v1::GraphUse graphs = Info().graphs();
  const uint64_t each = HasGraphs() ? eager.size() : 0;
  EXPECT_EQ(graphs.captures(), each);
  EXPECT_EQ(graphs.replays(), each);
  EXPECT_EQ(graphs.cached(), each);
}

TEST_P(Layers, AllSizesOfABatchShareSixteenGraphs) {
  const MadeModel made{.layers = 1};
  const Folder folder;
  ASSERT_NO_FATAL_FAILURE(Serve({made.WriteTo(folder.Path("model"))}));
  OpCase call = made.Call(0, 256, 1);
  const HostTensor x = call.inputs["x"];
  const HostTensor whole = AnswerX(call);
  for (int turn = 0; turn < 256 + 4; ++turn) {
    const int tokens = 1 + turn % 256;
    call.inputs["x"] = x.Rows(256 - tokens, tokens);
    EXPECT_TRUE(AnswerX(call) == whole.Rows(256 - tokens, tokens)) << tokens;
  }
  EXPECT_EQ(Info().graphs().cached(), HasGraphs() ? 16 : 0);
}

TEST_P(Layers, ConcurrentClientsGetTheBitsOfALoneOne) {
  const MadeModel made{.layers = 4};
  const Folder folder;
  ASSERT_NO_FATAL_FAILURE(Serve({made.WriteTo(folder.Path("model"))}));
  std::vector<HostTensor> alone(8);
  const auto call = [&](int client) { return made.Call(client % 4, 1 + 9 * client, client); };
  for (int client = 0; client < 8; ++client) alone[client] = AnswerX(call(client));
  std::vector<std::jthread> clients(8);
  for (int client = 0; client < 8; ++client) {
    clients[client] = std::jthread([&, client] {
      for (int turn = 0; turn < 10; ++turn) EXPECT_TRUE(AnswerX(call(client)) == alone[client]);
    });
  }
}

MOED_TEST_ON(Layers, "cpu", "fake", "cuda");

using LayerTraffic = ServerTest;

TEST_P(LayerTraffic, TheTokensCrossTheBusOnceAndTheWeightsNever) {
  ASSERT_NO_FATAL_FAILURE(Serve({kQwen.model()}));
  const SharedObject shared(1 << 20);
  const std::string slice = Slice(buffers().ImportedHandle(shared.Region()));
  for (const int tokens : {1, 16, 300, 2100}) {
    const HostTensor x = reference::Random(1).Normal(DType::kBF16, {tokens, 64});
    const std::string form = absl::StrCat("dtype: DTYPE_BF16 shape: [", tokens, ", 64]");
    for (const OpCase& call : {OpCase{"Forward", "layer: 1", {{"x", x}}},
                               OpCase{"Forward", "layer: 1 " + InBuffer("x", form, slice)}}) {
      fake().uploaded_bytes = 0;
      fake().launches = 0;
      EXPECT_OK(StatusOf(call));
      EXPECT_EQ(fake().uploaded_bytes, x.bytes().size()) << call.ToString();
      EXPECT_EQ(fake().launches, 1);
    }
  }
}

MOED_TEST_ON(LayerTraffic, "fake");

}  // namespace
}  // namespace moed::test
