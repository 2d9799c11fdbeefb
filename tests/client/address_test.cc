#include "moed/client/cpp/transport/address.h"

#include <array>
#include <csignal>
#include <fstream>

#include "moed/tests/client/support.h"
#include "nlohmann/json.hpp"

namespace moed::client_tests {
namespace {

// The Python client reads the same table. Nothing connects to these addresses.
TEST(Address, IsReadAsTheTableSays) {
  const auto table =
      nlohmann::json::parse(std::ifstream(SourcePath("tests/client/addresses.json")));
  for (const std::string address : table.at("on_this_host")) {
    EXPECT_TRUE(transport::StaysOnHost(address)) << address;
  }
  for (const std::string address : table.at("elsewhere")) {
    EXPECT_FALSE(transport::StaysOnHost(address)) << address;
  }
  for (const auto& given : table.at("targets").items()) {
    EXPECT_THAT(transport::SplitAddresses(given.key()),
                testing::ElementsAre(given.value().get<std::string>()));
  }
}

TEST(Address, NobodyListensOnlyWhereNoServerIsLeft) {
  const auto nobody_listens = [](const std::string& address) {
    return transport::NobodyListens(transport::SplitAddresses(address).front(), absl::Seconds(5));
  };
  const Scratch scratch;
  EXPECT_TRUE(nobody_listens(scratch.Path("missing.sock")));
  const auto server = Value(ServerProcess::Start(scratch.Path("s"), {"--device=cpu", kNoDrain}));
  ASSERT_NE(server, nullptr);
  const std::string link = scratch.Path("100% sure?.sock");
  std::filesystem::create_symlink(scratch.Path("s"), link);
  const std::array addresses = {server->tcp_address(), server->unix_address(), link};
  server->Pause();
  for (const std::string& address : addresses) EXPECT_FALSE(nobody_listens(address)) << address;
  server->Signal(SIGKILL);
  server->Wait();
  for (const std::string& address : addresses) EXPECT_TRUE(nobody_listens(address)) << address;
}

}  // namespace
}  // namespace moed::client_tests
