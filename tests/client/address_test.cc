#include "moed/client/cpp/transport/address.h"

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

}  // namespace
}  // namespace moed::client_tests
