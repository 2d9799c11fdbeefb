#include "moed/tests/server/fixture.h"

#include <utility>

namespace moed::test {

std::string DeviceName(const testing::TestParamInfo<const char*>& info) { return info.param; }

v1::GetInfoResponse InfoOf(const Connection& connection) {
  v1::GetInfoResponse info;
  EXPECT_OK(connection.Call("GetInfo", v1::GetInfoRequest(), info));
  return info;
}

void ServerTest::SetUp() {
  if (std::string(GetParam()) == "cuda") {
    if (const absl::Status gpu = server::OpenCudaDevice(0).status(); !gpu.ok())
      GTEST_SKIP() << gpu.message();
  }
  Restart({.lanes = kStreams});
}

void ServerTest::RestartWith(server::ServerOptions options) {
  Stop();
  const std::string name = GetParam();
  absl::StatusOr<std::unique_ptr<server::Device>> device =
      name == "cuda"  ? server::OpenCudaDevice(0)
      : name == "cpu" ? server::OpenCpuDevice(0)
                      : OpenFakeDevice(fake_);
  ASSERT_OK(device.status());
  options.listen = {"127.0.0.1:0", "unix:" + folder_.Path("socket")};
  options.drain = {};
  absl::StatusOr<std::unique_ptr<server::Server>> started =
      server::Server::Start(options, *std::move(device), server::Log(server::LogLevel::kWarning));
  ASSERT_OK(started.status());
  server_ = *std::move(started);
  connection_ = std::make_unique<Connection>(address());
  unix_connection_ = std::make_unique<Connection>(options.listen.back());
}

void ServerTest::Serve(const server::ModelChoice& model, const server::Limits& limits) {
  ASSERT_NO_FATAL_FAILURE(RestartWith({.limits = limits, .model = model}));
  ASSERT_TRUE(Eventually([&] { return Health(connection()) == "SERVING"; }));
}

reference::Tensors ServerTest::Answer(const OpCase& call) const {
  absl::StatusOr<reference::Tensors> got = Send(connection(), call);
  EXPECT_OK(got.status()) << call.ToString();
  return std::move(got).value_or(reference::Tensors());
}

void ServerTest::Soil(char byte) const {
  for (const int width : {4 << 20, 64 << 10, 15 << 10}) {
    OpCase call{"SortChunks", "sizes { shape: 1 ints: 1 } order { shape: 1 ints: 0 }"};
    (call.inputs["x"] = reference::HostTensor(DType::kU8, {1, width})).bytes().assign(width, byte);
    EXPECT_OK(StatusOf(call));
  }
}

}  // namespace moed::test
