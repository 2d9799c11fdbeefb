// Servers of the tiny checkpoints in tests/cases/layers.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "moed/tests/client/support.h"
#include "moed/v1/forward.pb.h"

namespace moed::client_tests {

std::string CaseFile(const std::string& model, const std::string& file);
// The case's tokens, for layer 1.
v1::ForwardRequest CaseRequest(const std::string& model);

// Returns when it has loaded the model.
std::unique_ptr<ServerProcess> ServeModel(const std::string& model, const std::string& socket,
                                          std::vector<std::string> flags = {});

// The norm of the difference over that of `want`. It is 0 for equal values, be they all zeros.
double RelativeError(const std::vector<float>& got, const std::vector<float>& want);

// A server for each list of flags.
class Pool {
 public:
  Pool(const std::string& model, const std::vector<std::vector<std::string>>& each);

  ServerProcess& operator[](size_t index) const { return *servers_.at(index); }
  std::string unix_addresses() const;
  std::string tcp_addresses() const;

 private:
  Scratch scratch_;
  std::vector<std::unique_ptr<ServerProcess>> servers_;
};

}  // namespace moed::client_tests
