// Forward through the C++ client, moectl and grpcurl.
#include <cmath>
#include <csignal>

#include "absl/strings/str_cat.h"
#include "moed/client/cpp/client.h"
#include "moed/client/cpp/tensors.h"
#include "moed/tests/client/served_test.h"
#include "nlohmann/json.hpp"

namespace moed::client_tests {
namespace {

std::string CaseFile(const std::string& model, const std::string& file) {
  return SourcePath(absl::StrCat("tests/cases/layers/", model, "/", file));
}

// Against transformers' answer for layer 1, which `got` may repeat.
double ErrorFor(const std::string& model, const std::vector<float>& got, size_t copies = 1) {
  const std::vector<float> want =
      Value(ToFloats(LoadTensors(CaseFile(model, "want.safetensors"))["x"]));
  if (got.size() != copies * want.size()) return INFINITY;
  double error = 0;
  double norm = 0;
  for (size_t i = 0; i < got.size(); ++i) {
    const double wanted = want[i % want.size()];
    error += (got[i] - wanted) * (got[i] - wanted);
    norm += wanted * wanted;
  }
  return std::sqrt(error / norm);
}

v1::ForwardRequest GraniteRequest() {
  v1::ForwardRequest request;
  request.set_layer(1);
  *request.mutable_x() = LoadTensors(CaseFile("granite", "in.safetensors"))["x"];
  return request;
}

// Returns when it has loaded the model.
std::unique_ptr<ServerProcess> ServeModel(const std::string& model, const std::string& socket,
                                          bool on_gpu) {
  std::unique_ptr<ServerProcess> server =
      Value(ServerProcess::Start(socket, {"--model=" + CaseFile(model, "model"), kNoDrain,
                                          on_gpu ? "--device=cuda:0" : "--device=cpu"}));
  if (server == nullptr) return nullptr;
  EXPECT_EQ(Client(server->unix_address()).CheckHealth({.wait_for_server = true}),
            absl::OkStatus());
  return server;
}

TEST_P(ServedTest, MoectlForwardGivesTransformersAnswerForEachCheckpoint) {
  for (const auto& [model, tolerance] : std::map<std::string, double>{{"deepseek-v3-fp8", 7e-2},
                                                                      {"gpt-oss-mxfp4", 2e-2},
                                                                      {"granite", 1e-2},
                                                                      {"mixtral", 1e-2},
                                                                      {"qwen3-moe", 1e-2}}) {
    const auto server = ServeModel(model, scratch().Path(model), on_gpu());
    ASSERT_NE(server, nullptr);
    for (const char* layer : {"--layer=1", R"(--options={"layer": 1})"}) {
      Tensors got = OutputsOf("forward", {"--server=" + server->tcp_address(), layer,
                                          "--in=" + CaseFile(model, "in.safetensors")});
      EXPECT_LT(ErrorFor(model, Value(ToFloats(got["x"]))), tolerance) << model << " " << layer;
    }
  }
}

TEST_P(ServedTest, MoectlShowsTheModelAndNamesWhatForwardLacks) {
  const auto server = ServeModel("granite", scratch().Path("socket"), on_gpu());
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
  const auto server = ServeModel("granite", scratch().Path("socket"), on_gpu());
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
  const auto server = ServeModel("granite", scratch().Path("socket"), on_gpu());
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
  const auto first = ServeModel("granite", scratch.Path("first"), false);
  const auto second = ServeModel("granite", scratch.Path("second"), false);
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
  const auto replacement = ServeModel("mixtral", scratch.Path("second"), false);
  EXPECT_TRUE(HasError(client.Forward(request).status(), absl::StatusCode::kFailedPrecondition,
                       "this server has another checkpoint"));
}

TEST(Replicas, ForwardNeverMixesCheckpoints) {
  const Scratch scratch;
  const auto first = ServeModel("granite", scratch.Path("first"), false);
  const auto second = ServeModel("mixtral", scratch.Path("second"), false);
  ASSERT_TRUE(first != nullptr && second != nullptr);
  const Client client(first->unix_address() + "," + second->unix_address());
  const auto is_refused = [](const absl::Status& status) {
    return HasError(status, absl::StatusCode::kFailedPrecondition, "earlier answers came from");
  };
  // Calls take turns.
  v1::ForwardResponse response = Value(client.Forward(GraniteRequest()));
  EXPECT_TRUE(is_refused(client.Forward(GraniteRequest()).status()));
  EXPECT_EQ(Stream(client).Call(GraniteRequest(), response), absl::OkStatus());
  EXPECT_TRUE(is_refused(Stream(client).Call(GraniteRequest(), response)));
}

}  // namespace
}  // namespace moed::client_tests
