// Forward through the C++ client, moectl and grpcurl.
#include <csignal>

#include "absl/strings/str_cat.h"
#include "moed/client/cpp/client.h"
#include "moed/client/cpp/tensors.h"
#include "moed/tests/client/pools.h"
#include "moed/tests/client/served_test.h"
#include "nlohmann/json.hpp"

namespace moed::client_tests {
namespace {

// Against transformers' answer for layer 1, which `got` may repeat.
double ErrorFor(const std::string& model, const std::vector<float>& got, size_t copies = 1) {
  const std::vector<float> once =
      Value(ToFloats(LoadTensors(CaseFile(model, "want.safetensors"))["x"]));
  std::vector<float> want;
  for (size_t i = 0; i < copies; ++i) want.insert(want.end(), once.begin(), once.end());
  return RelativeError(got, want);
}

v1::ForwardRequest GraniteRequest() { return CaseRequest("granite"); }

std::vector<std::string> DeviceFlag(bool on_gpu) {
  return {on_gpu ? "--device=cuda:0" : "--device=cpu"};
}

TEST_P(ServedTest, MoectlForwardGivesTransformersAnswerForEachCheckpoint) {
  for (const auto& [model, tolerance] : std::map<std::string, double>{{"deepseek-v3-fp8", 7e-2},
                                                                      {"gpt-oss-mxfp4", 2e-2},
                                                                      {"granite", 1e-2},
                                                                      {"mixtral", 1e-2},
                                                                      {"qwen3-moe", 1e-2}}) {
    const auto server = ServeModel(model, scratch().Path(model), DeviceFlag(on_gpu()));
    ASSERT_NE(server, nullptr);
    for (const char* layer : {"--layer=1", R"(--options={"layer": 1})"}) {
      Tensors got = OutputsOf("forward", {"--server=" + server->tcp_address(), layer,
                                          "--in=" + CaseFile(model, "in.safetensors")});
      EXPECT_LT(ErrorFor(model, Value(ToFloats(got["x"]))), tolerance) << model << " " << layer;
    }
  }
}

TEST_P(ServedTest, MoectlShowsTheModelAndNamesWhatForwardLacks) {
  const auto server = ServeModel("granite", scratch().Path("socket"), DeviceFlag(on_gpu()));
  ASSERT_NE(server, nullptr);
  const std::string at = "--server=" + server->unix_address();
  const auto model = nlohmann::json::parse(RunMoectl({"info", at}).out)["model"];
  EXPECT_EQ(model["type"], "granitemoe");
  EXPECT_EQ(model["layers"][0]["index"], 0);
  EXPECT_EQ(model["layers"][1]["num_experts"], 10);

  const std::string in = "--in=" + CaseFile("granite", "in.safetensors");
  EXPECT_TRUE(Succeeded(RunOp("forward", {at, in, "--layer=0"})));
  EXPECT_TRUE(FailedWith(RunOp("forward", {at, in}), "layer: is missing; this server has 0-1"));
  EXPECT_TRUE(FailedWith(RunOp("forward", {in, "--layer=1"}), "start it with --model"));
  EXPECT_TRUE(FailedWith(RunOp("forward", {at, in, "--layer=1", "--model=folder"}),
                         "forward takes no --model"));
}

TEST_P(ServedTest, ForwardTakesEachPathOfTheClient) {
  const auto server = ServeModel("granite", scratch().Path("socket"), DeviceFlag(on_gpu()));
  ASSERT_NE(server, nullptr);
  v1::ForwardRequest large = GraniteRequest();
  constexpr int kCopies = 440;  // over 1 MiB, so that it is staged on either socket
  std::string x;
  for (int i = 0; i < kCopies; ++i) x += large.x().data();
  *large.mutable_x() = EmptyTensor(v1::DTYPE_BF16, {19 * kCopies, 64});
  large.set_x_dtype(v1::DTYPE_F32);
  for (const std::string& address : {server->tcp_address(), server->unix_address()}) {
    const Client client(address);
    const v1::ForwardResponse unary = Value(client.Forward(GraniteRequest()));
    EXPECT_LT(ErrorFor("granite", Value(ToFloats(unary.x()))), 1e-2);
    EXPECT_EQ(Value(client.CallAsync(GraniteRequest()).get()).x().data(), unary.x().data());
    v1::ForwardResponse streamed;
    EXPECT_EQ(Stream(client).Call(GraniteRequest(), streamed), absl::OkStatus());
    EXPECT_EQ(streamed.x().data(), unary.x().data());

    std::vector<float> answer(x.size() / 2);
    const v1::ForwardResponse placed = Value(
        client.Forward(large, {.inputs = {{"x", std::as_bytes(std::span(x))}},
                               .outputs = {{"x", std::as_writable_bytes(std::span(answer))}}}));
    EXPECT_EQ(placed.fingerprint(), Value(client.GetInfo()).model().fingerprint());
    EXPECT_LT(ErrorFor("granite", answer, kCopies), 1e-2) << address;
  }
}

TEST_P(ServedTest, GrpcurlCallsForwardWithPlainNumbers) {
  if (!Succeeded(RunProgram({"grpcurl", "-version"}))) GTEST_SKIP() << "grpcurl is not in PATH";
  const auto server = ServeModel("granite", scratch().Path("socket"), DeviceFlag(on_gpu()));
  ASSERT_NE(server, nullptr);
  const nlohmann::json request = {
      {"layer", 1},
      {"x", {{"shape", {19, 64}}, {"floats", Value(ToFloats(GraniteRequest().x()))}}}};
  const Outcome outcome = RunProgram({"grpcurl", "-plaintext", "-d", request.dump(),
                                      server->tcp_address(), "moed.v1.Moe/Forward"});
  ASSERT_TRUE(Succeeded(outcome));
  EXPECT_LT(ErrorFor("granite", nlohmann::json::parse(outcome.out)["x"]["floats"]), 1e-2);
}

TEST(Replicas, ForwardOutlivesOneAndRefusesAReplacementWithOtherWeights) {
  const Scratch scratch;
  const auto first = ServeModel("granite", scratch.Path("first"));
  const auto second = ServeModel("granite", scratch.Path("second"));
  ASSERT_TRUE(first != nullptr && second != nullptr);
  const Client client(first->unix_address() + "," + second->unix_address());
  Stream stream(client);
  v1::ForwardRequest request = GraniteRequest();
  request.set_fingerprint(Value(client.GetInfo()).model().fingerprint());
  const std::string answer = Value(client.Forward(request)).x().data();
  for (int call = 0; call < 8; ++call) {
    if (call == 4) first->Stop(SIGKILL);
    v1::ForwardResponse streamed;
    EXPECT_EQ(stream.Call(request, streamed), absl::OkStatus());
    EXPECT_TRUE(streamed.x().data() == answer &&
                Value(client.Forward(request)).x().data() == answer);
  }
  second->Stop(SIGKILL);
  const auto replacement = ServeModel("mixtral", scratch.Path("second"));
  EXPECT_TRUE(HasError(client.Forward(request).status(), absl::StatusCode::kFailedPrecondition,
                       replacement->unix_address() + " has another checkpoint"));
}

TEST(Replicas, ForwardNeverMixesCheckpoints) {
  const Scratch scratch;
  const auto first = ServeModel("granite", scratch.Path("first"));
  const auto second = ServeModel("mixtral", scratch.Path("second"));
  ASSERT_TRUE(first != nullptr && second != nullptr);
  const Client client(first->unix_address() + "," + second->unix_address());
  EXPECT_TRUE(HasError(client.Forward(GraniteRequest()).status(),
                       absl::StatusCode::kFailedPrecondition,
                       second->unix_address() + " has another checkpoint"));
  second->Stop(SIGKILL);
  EXPECT_EQ(client.Forward(GraniteRequest()).status(), absl::OkStatus());

  // One address is not asked before a call, so it is the answer that tells.
  const Client lone(first->unix_address());
  v1::ForwardResponse response = Value(lone.Forward(GraniteRequest()));
  first->Stop(SIGKILL);
  const auto replacement = ServeModel("mixtral", scratch.Path("first"));
  for (const absl::Status& status :
       {lone.Call(GraniteRequest(), response), Stream(lone).Call(GraniteRequest(), response)}) {
    EXPECT_TRUE(
        HasError(status, absl::StatusCode::kFailedPrecondition, "earlier answers came from"));
  }
}

}  // namespace
}  // namespace moed::client_tests
