#include "moed/tests/client/pools.h"

#include <cmath>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "moed/client/cpp/client.h"

namespace moed::client_tests {

std::string CaseFile(const std::string& model, const std::string& file) {
  return SourcePath(absl::StrCat("tests/cases/layers/", model, "/", file));
}

v1::ForwardRequest CaseRequest(const std::string& model) {
  v1::ForwardRequest request;
  request.set_layer(1);
  *request.mutable_x() = LoadTensors(CaseFile(model, "in.safetensors"))["x"];
  return request;
}

std::unique_ptr<ServerProcess> ServeModel(const std::string& model, const std::string& socket,
                                          std::vector<std::string> flags) {
  flags.insert(flags.begin(), {"--model=" + CaseFile(model, "model"), kNoDrain});
  std::unique_ptr<ServerProcess> server = ServerProcess::Start(socket, flags).value();
  EXPECT_EQ(Client(server->unix_address()).CheckHealth({.wait_for_server = true}),
            absl::OkStatus());
  return server;
}

double RelativeError(const std::vector<float>& got, const std::vector<float>& want) {
  if (got == want) return 0;
  if (got.size() != want.size()) return INFINITY;
  double error = 0;
  double norm = 0;
  for (size_t i = 0; i < got.size(); ++i) {
    error += std::pow(double{got[i]} - want[i], 2);
    norm += std::pow(double{want[i]}, 2);
  }
  return std::sqrt(error / norm);
}

Pool::Pool(const std::string& model, const std::vector<std::vector<std::string>>& each) {
  for (const std::vector<std::string>& flags : each) {
    servers_.push_back(ServeModel(model, scratch_.Path(absl::StrCat(servers_.size())), flags));
  }
}

std::string Pool::unix_addresses() const {
  return absl::StrJoin(
      servers_, ",", [](std::string* out, const auto& server) { *out += server->unix_address(); });
}

std::string Pool::tcp_addresses() const {
  return absl::StrJoin(servers_, ",",
                       [](std::string* out, const auto& server) { *out += server->tcp_address(); });
}

}  // namespace moed::client_tests
