// Runs a server's first layer in three ways: by a plain call, on a stream, and from the caller's
// own memory. docs/cpp-client.md quotes this file.

#include <cstdlib>
#include <iostream>
#include <numeric>
#include <string>
#include <vector>

#include "absl/flags/flag.h"
#include "absl/flags/parse.h"
#include "moed/client/cpp/client.h"
#include "moed/client/cpp/tensors.h"

ABSL_FLAG(std::string, server, moed::kDefaultServer, "the server's HOST:PORT or unix:PATH");

namespace {

constexpr int kTokens = 16;

absl::Status RunFirstLayer(const moed::Client& client) {
  const auto info = client.GetInfo();
  if (!info.ok()) return info.status();
  if (!info->has_model()) return absl::FailedPreconditionError("the server has no --model");
  const moed::v1::Model& model = info->model();
  const int hidden = model.layers(0).hidden_size();
  std::vector<float> tokens(size_t{kTokens} * hidden);
  std::iota(tokens.begin(), tokens.end(), 0.0F);

  moed::v1::ForwardRequest request;
  request.set_layer(model.layers(0).index());
  request.set_fingerprint(model.fingerprint());
  *request.mutable_x() = moed::F32Tensor({kTokens, hidden}, tokens);

  const auto response = client.Forward(request, {.timeout = absl::Seconds(10)});
  if (!response.ok()) return response.status();
  const std::vector<float> answer = moed::ToFloats(response->x()).value();

  moed::Stream stream(client);
  moed::v1::ForwardResponse streamed;
  absl::Status status = stream.Send(request);
  if (status.ok()) status = stream.Receive(streamed);
  if (!status.ok()) return status;

  std::vector<float> received(tokens.size());
  *request.mutable_x() = moed::EmptyTensor(moed::v1::DTYPE_F32, {kTokens, hidden});
  const auto in_place =
      client.Forward(request, {.inputs = {{"x", std::as_bytes(std::span(tokens))}},
                               .outputs = {{"x", std::as_writable_bytes(std::span(received))}}});
  if (!in_place.ok()) return in_place.status();

  const bool same = moed::ToFloats(streamed.x()).value() == answer && received == answer;
  return same ? absl::OkStatus() : absl::InternalError("the three answers differ");
}

}  // namespace

int main(int argc, char** argv) {
  absl::ParseCommandLine(argc, argv);
  const absl::Status status = RunFirstLayer(moed::Client(absl::GetFlag(FLAGS_server)));
  if (!status.ok()) {
    std::cerr << status << "\n";
    return EXIT_FAILURE;
  }
  std::cout << "All three calls gave the same answer.\n";
}
