#pragma once

#include <memory>
#include <string>

#include "moed/server/server.h"
#include "moed/tests/server/buffer_calls.h"
#include "moed/tests/server/expectations.h"
#include "moed/tests/server/fake_device.h"
#include "moed/tests/server/moed_program.h"
#include "moed/tests/server/op_case.h"
#include "moed/tests/support/folder.h"
#include "moed/tests/support/text.h"
#include "moed/v1/info.pb.h"

// Runs a ServerTest suite on each of the devices, whose names end the tests' names.
#define MOED_TEST_ON(Suite, ...) \
  INSTANTIATE_TEST_SUITE_P(, Suite, testing::Values(__VA_ARGS__), ::moed::test::DeviceName)

namespace moed::test {

std::string DeviceName(const testing::TestParamInfo<const char*>& info);

v1::GetInfoResponse InfoOf(const Connection& connection);

// A new server on "cpu", "cuda" or "fake", and a connection to it on each kind of socket.
class ServerTest : public testing::TestWithParam<const char*> {
 protected:
  static constexpr int kStreams = 4;

  void SetUp() override;
  void Restart(const server::Limits& limits) { RestartWith({.limits = limits}); }
  // Sets `listen` and `drain` itself.
  void RestartWith(server::ServerOptions options);
  // Restarts with the model, and returns when it is loaded.
  void Serve(const server::ModelChoice& model, const server::Limits& limits = {.lanes = kStreams});
  void Stop() { server_.reset(); }

  bool HasGraphs() const { return std::string(GetParam()) != "cpu"; }
  FakeControls& fake() { return fake_; }
  const server::Server& server() const { return *server_; }
  const std::string& address() const { return server_->addresses().front(); }
  const Connection& connection() const { return *connection_; }
  const Connection& unix_connection() const { return *unix_connection_; }
  BufferCalls buffers() const { return BufferCalls(unix_connection()); }

  v1::GetInfoResponse Info() const { return InfoOf(connection()); }
  absl::Status Check(const OpCase& call) const { return SendAndCheck(connection(), call); }
  absl::Status StatusOf(const OpCase& call) const { return Respond(connection(), call).status(); }
  // No tensors, and a test failure, if the call fails.
  reference::Tensors Answer(const OpCase& call) const;
  // Leaves this byte where later calls keep their tensors, whatever their size.
  void Soil(char byte) const;

 private:
  Folder folder_;
  FakeControls fake_;
  std::unique_ptr<server::Server> server_;
  std::unique_ptr<Connection> connection_;
  std::unique_ptr<Connection> unix_connection_;
};

}  // namespace moed::test
