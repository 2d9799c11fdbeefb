// What only the C++ client and moectl do on shards. The rest is in scenarios.json.
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "moed/client/cpp/transport/layer_map.h"
#include "moed/tests/client/pools.h"
#include "moed/tests/client/requests.h"
#include "moed/tests/client/served_test.h"

namespace moed::client_tests {
namespace {

using absl::StatusCode;

std::vector<float> AnswerOf(const absl::StatusOr<v1::ForwardResponse>& response) {
  return Value(ToFloats(Value(response).x()));
}

TEST_P(ServedTest, MoectlForwardOnShardsGivesTransformersAnswer) {
  // With a GPU, one shard is on it and the others on the CPU.
  const std::string device = on_gpu() ? "--device=cuda:0" : "--device=cpu";
  for (const auto& [model, tolerance] : std::map<std::string, double>{
           {"deepseek-v3-fp8", 7e-2}, {"gpt-oss-mxfp4", 2e-2}, {"qwen3-moe", 1e-2}}) {
    const Pool pool(model, {{"--shard=0/3", device}, {"--shard=1/3"}, {"--shard=2/3"}});
    const std::string in = "--in=" + CaseFile(model, "in.safetensors");
    Tensors got = OutputsOf("forward", {"--server=" + pool.tcp_addresses(), "--layer=1", in});
    Tensors want = LoadTensors(CaseFile(model, "want.safetensors"));
    EXPECT_LT(RelativeError(Value(ToFloats(got["x"])), Value(ToFloats(want["x"]))), tolerance);
    EXPECT_TRUE(FailedWith(RunOp("forward", {"--server=" + pool[1].tcp_address(), "--layer=1", in}),
                           "shard 0/3 and shard 2/3 are missing"));
  }
}

TEST(LayerMap, AServerThatIsLoadingTakesNoWork) {
  transport::TaskPool threads(1);
  const auto member = [&](const std::string& name, const std::string& model) {
    return transport::Member{
        std::make_shared<transport::Server>("unix:" + name, ClientOptions(), false, threads),
        std::make_unique<v1::Model>(
            WithOptions<v1::Model>(absl::StrCat(R"({"moe_layers": [1], )", model, "}")))};
  };
  const auto first = member("first", R"("shard": 0, "shards": 2, "loaded": true,
      "layers": [{"index": 1, "num_experts": 2, "experts": [0], "adds_shared": true}])");
  const auto second = member("second", R"("shard": 1, "shards": 2, "loaded": true,
      "layers": [{"index": 1, "num_experts": 2, "experts": [1]}])");
  const auto loading = member("whole", R"("shards": 1, "layers": [{"index": 1}])");
  const auto map = [](const std::vector<const transport::Member*>& members) {
    return transport::MapLayer(members, 1, "", StatusCode::kFailedPrecondition);
  };
  EXPECT_EQ(map({&loading, &first, &second}).value()->parts.size(), 2);
  EXPECT_TRUE(HasError(map({&loading, &first}).status(), StatusCode::kUnavailable,
                       "shard 1/2 is missing; the weights are still loading at unix:whole"));
}

class Shards : public testing::Test {
 protected:
  const Pool pool_{"granite", {{"--shard=0/2"}, {"--shard=1/2"}}};
  const Pool whole_server_{"granite", {{}}};
  const Client client_{pool_.unix_addresses()};
  const Client whole_{whole_server_.unix_addresses()};
  v1::ForwardRequest request_ = CaseRequest("granite");
  const std::vector<float> tokens_ = Value(ToFloats(request_.x()));
};

TEST_F(Shards, ThePartsAreAddedInF32AndRoundedOnce) {
  for (const auto make : {Bf16Tensor, F16Tensor}) {
    *request_.mutable_x() = make({19, 64}, tokens_);
    request_.set_x_dtype(v1::DTYPE_F32);
    const std::vector<float> exact = AnswerOf(client_.Forward(request_));
    EXPECT_LT(RelativeError(exact, AnswerOf(whole_.Forward(request_))), 1e-6);
    request_.clear_x_dtype();
    EXPECT_EQ(Value(client_.Forward(request_)).x().SerializeAsString(),
              make({19, 64}, exact).SerializeAsString());
  }
}

TEST_F(Shards, TheyGiveTheGatesChoicesAndTheTiming) {
  for (const char* want : {R"(["x", "ids", "weights"])", R"(["ids"])", R"(["weights", "x"])"}) {
    request_.clear_want();
    ASSERT_EQ(ApplyOptions(absl::StrCat(R"({"timed": true, "want": )", want, "}"), request_),
              absl::OkStatus());
    v1::ForwardResponse got = Value(client_.Forward(request_));
    v1::ForwardResponse expected = Value(whole_.Forward(request_));
    EXPECT_GT(got.timing().total_us(), 0);
    EXPECT_EQ(got.has_x(), expected.has_x());
    for (v1::ForwardResponse* response : {&got, &expected}) {
      response->clear_timing();
      response->clear_x();
    }
    EXPECT_EQ(got.DebugString(), expected.DebugString()) << want;
  }
}

TEST_F(Shards, ReadableValuesGetAReadableAnswer) {
  *request_.mutable_x() = EmptyTensor(v1::DTYPE_UNSPECIFIED, {2, 64});
  request_.mutable_x()->mutable_floats()->Add(tokens_.begin(), tokens_.begin() + 128);
  for (const char* choices : {"{}", R"({"ids": {"shape": [2, 1], "ints": [9, 0]},
                                        "weights": {"shape": [2, 1], "floats": [1, 2]}})"}) {
    ASSERT_EQ(ApplyOptions(choices, request_), absl::OkStatus());
    const v1::ForwardResponse response = Value(client_.Forward(request_));
    EXPECT_EQ(response.x().floats_size(), 128);
    EXPECT_LT(RelativeError(AnswerOf(response), AnswerOf(whole_.Forward(request_))), 1e-6);
  }
}

TEST_F(Shards, AMalformedCallGetsAWholeServersError) {
  const std::string one = R"({"shape": [1, 1], "ints": [9]})";
  const auto changed = [&](const std::string& json) {
    v1::ForwardRequest request = request_;
    request.mutable_x()->set_shape(0, 1);
    request.mutable_x()->mutable_data()->resize(128);
    EXPECT_EQ(ApplyOptions(absl::StrReplaceAll(json, {{"ONE", one}}), request), absl::OkStatus());
    return request;
  };
  for (const char* json : {
           R"({"x": {"shape": [2, 64]}})",
           R"({"x": {"shape": [2, 32]}})",
           R"({"x": {"shape": [64]}})",
           R"({"x": {"dtype": "I16"}})",
           R"({"x": null})",
           R"({"x_dtype": "F16"})",
           R"({"layer": null})",
           R"({"want": ["x", "y"]})",
           R"({"fingerprint": "other"})",
           R"({"ids": ONE})",
           R"({"weights": ONE})",
           R"({"ids": ONE, "weights": ONE})",
           R"({"ids": ONE, "weights": {"shape": [1, 2], "floats": [1, 1]}})",
           R"({"ids": ONE, "weights": {"shape": [1, 1], "floats": [1]}, "want": ["x", "ids"]})",
       }) {
    const absl::Status expected = whole_.Forward(changed(json)).status();
    ASSERT_FALSE(expected.ok()) << json;
    EXPECT_TRUE(HasError(client_.Forward(changed(json)).status(), expected.code(),
                         std::string(expected.message())))
        << json;
  }
}

TEST_F(Shards, LargeTensorsGoFromAndToTheCallersMemory) {
  constexpr int kTokens = 19 * 440;  // over 1 MiB, so that it is staged on either socket
  std::string x;
  while (x.size() < size_t{kTokens} * 128) x += request_.x().data();
  *request_.mutable_x() = RawTensor(v1::DTYPE_BF16, {kTokens, 64}, x);
  request_.set_x_dtype(v1::DTYPE_F32);
  request_.add_want("x");
  request_.add_want("ids");
  const v1::ForwardResponse expected = Value(whole_.Forward(request_));
  request_.clear_want();
  request_.mutable_x()->clear_data();
  for (const std::string& addresses : {pool_.unix_addresses(), pool_.tcp_addresses()}) {
    const Client client(addresses);
    std::vector<float> answer(x.size() / 2);
    std::string ids(expected.ids().data().size(), '\0');
    std::string lent = x;
    CallOptions options = {.inputs = {{"x", std::as_bytes(std::span(lent))}},
                           .outputs = {{"x", std::as_writable_bytes(std::span(answer))},
                                       {"ids", std::as_writable_bytes(std::span(ids))}}};
    v1::ForwardResponse response = Value(client.Forward(request_, options));
    EXPECT_EQ(ByteSize(response.x()), answer.size() * sizeof(float));
    EXPECT_LT(RelativeError(answer, AnswerOf(expected)), 1e-5);
    EXPECT_TRUE(ids == expected.ids().data());

    const std::vector<float> unary = answer;
    std::ranges::fill(answer, 0);
    Stream stream(client);
    EXPECT_EQ(stream.Send(request_, options), absl::OkStatus());
    std::ranges::fill(lent, 0);
    EXPECT_EQ(stream.Receive(response), absl::OkStatus());
    EXPECT_TRUE(answer == unary);

    options.outputs["x"] = options.outputs["x"].first(8);
    EXPECT_TRUE(IsInvalid(client.Forward(request_, options), "its memory in `outputs` has 8"));
  }
}

TEST_F(Shards, AStreamAnswersInOrderAmongOtherOpsAndFailures) {
  v1::ForwardRequest other = request_;
  other.set_layer(0);
  v1::ForwardRequest refused = request_;
  *refused.mutable_ids() = I32Tensor({19, 2}, std::vector<int32_t>(38, 9));
  refused.mutable_ids()->mutable_data()->at(0) = 0;  // so that both shards get it
  *refused.mutable_weights() = refused.ids();
  Stream stream(client_);
  ASSERT_EQ(stream.Send(request_), absl::OkStatus());
  ASSERT_EQ(stream.Send(TwoTokens<v1::RouteRequest>()), absl::OkStatus());
  ASSERT_EQ(stream.Send(refused), absl::OkStatus());
  ASSERT_EQ(stream.Send(other), absl::OkStatus());
  EXPECT_EQ(stream.pending(), 4);
  v1::ForwardResponse response;
  v1::RouteResponse routed;
  EXPECT_EQ(stream.Receive(response), absl::OkStatus());
  EXPECT_EQ(AnswerOf(response), AnswerOf(client_.Forward(request_)));
  EXPECT_EQ(stream.Receive(routed), absl::OkStatus());
  EXPECT_TRUE(IsInvalid(stream.Receive(response), "weights"));
  EXPECT_EQ(stream.Receive(response), absl::OkStatus());
  EXPECT_EQ(AnswerOf(response), AnswerOf(client_.CallAsync(other).get()));
}

TEST_F(Shards, TheyAreCalledAtOnce) {
  ASSERT_EQ(client_.Forward(request_).status(), absl::OkStatus());
  *request_.mutable_x() = F32Tensor({1, 64}, {tokens_.data(), 64});
  *request_.mutable_ids() = I32Tensor({1, 2}, {0, 9});
  *request_.mutable_weights() = F32Tensor({1, 2}, {1, 1});
  const Client second(pool_[1].unix_address());
  const auto calls = [&] { return Value(second.GetLoad()).counters(1).calls(); };
  for (const bool streamed : {false, true}) {
    Stream stream(client_);
    v1::ForwardResponse response;
    ASSERT_EQ(stream.Call(request_, response), absl::OkStatus());
    const int64_t before = calls();
    pool_[0].Pause();
    auto status = std::async([&] {
      return streamed ? stream.Call(request_, response) : client_.Call(request_, response);
    });
    EXPECT_TRUE(Eventually([&] { return calls() > before; }));
    pool_[0].Resume();
    EXPECT_EQ(status.get(), absl::OkStatus());
  }
}

TEST_F(Shards, ACallThatNamesAHoldingGetsThatShardsPart) {
  std::vector<float> sum(tokens_.size());
  request_.set_x_dtype(v1::DTYPE_F32);
  for (const auto& [address, info] : Value(client_.GetInfoOfEach())) {
    request_.set_holding(info.model().holding());
    const v1::ForwardResponse part = Value(Client(address).Forward(request_));
    EXPECT_TRUE(part.partial());
    std::ranges::transform(sum, AnswerOf(part), sum.begin(), std::plus());
  }
  request_.clear_holding();
  EXPECT_EQ(sum, AnswerOf(client_.Forward(request_)));
}

TEST_F(Shards, ACallMayWaitForAShardOrBeCancelled) {
  const Scratch scratch;
  const Client client(pool_[0].unix_address() + "," + scratch.Path("late"));
  EXPECT_TRUE(HasError(client.Forward(request_).status(), StatusCode::kUnavailable, "shard 1/2"));
  EXPECT_TRUE(HasError(
      client.Forward(request_, {.timeout = absl::Milliseconds(300), .wait_for_server = true})
          .status(),
      StatusCode::kDeadlineExceeded, "no answer"));
  std::stop_source stop;
  auto cancelled = client.CallAsync(request_, {.wait_for_server = true, .stop = stop.get_token()});
  auto waiting = client.CallAsync(request_, {.wait_for_server = true});
  stop.request_stop();
  EXPECT_EQ(cancelled.get().status().code(), StatusCode::kCancelled);
  const auto late = ServeModel("granite", scratch.Path("late"), {"--shard=1/2"});
  EXPECT_EQ(AnswerOf(waiting.get()), AnswerOf(client_.Forward(request_)));
}

TEST_F(Shards, AReplicaThatWasDownAtFirstGetsCallsLater) {
  const Scratch scratch;
  const Client client(pool_.unix_addresses() + "," + scratch.Path("late"));
  ASSERT_EQ(client.Forward(request_).status(), absl::OkStatus());
  const auto late = ServeModel("granite", scratch.Path("late"), {"--shard=1/2"});
  const Client direct(late->unix_address());
  EXPECT_TRUE(Eventually([&] {
    return client.Forward(request_).ok() && Value(direct.GetLoad()).counters(1).calls() > 0;
  }));
}

TEST_F(Shards, APipelinedCallNeverGivesAPartForTheWhole) {
  Stream stream((Client(pool_[0].unix_address())));
  v1::ForwardResponse response;
  ASSERT_EQ(stream.Send(request_), absl::OkStatus());
  EXPECT_TRUE(HasError(stream.Receive(response), StatusCode::kFailedPrecondition, "shard 1/2"));
  EXPECT_FALSE(response.has_x());
}

}  // namespace
}  // namespace moed::client_tests
