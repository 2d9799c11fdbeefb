#include "moed/tests/server/moed_program.h"

#include <filesystem>
#include <utility>

#include "absl/strings/match.h"

namespace moed::test {
namespace {

Words CommandOf(const Words& arguments, Words environment) {
  Words command = std::move(environment);
  command.insert(command.begin(), "env");
  const bool fake = !arguments.empty() && arguments[0] == kOnFakeDevice;
  command.push_back(fake ? std::filesystem::read_symlink("/proc/self/exe").string()
                         : ProgramPath("moed"));
  command.insert(command.end(), arguments.begin(), arguments.end());
  return command;
}

}  // namespace

Moed::Moed(const Words& arguments, Words environment)
    : ServerProcess(CommandOf(arguments, std::move(environment))) {}

std::string Moed::Address() {
  const Words addresses = Addresses(1);
  EXPECT_FALSE(addresses.empty()) << Output();
  return addresses.empty() ? "unix:/dev/null" : addresses[0];
}

testing::AssertionResult Moed::Says(const std::string& text) {
  Eventually([&] { return !Running() || absl::StrContains(Output(), text); });
  if (absl::StrContains(Output(), text)) return testing::AssertionSuccess();
  return testing::AssertionFailure() << "it said only:\n" << Output();
}

testing::AssertionResult Moed::Exits(int code, const std::string& saying) {
  if (!Eventually([&] { return !Running(); })) {
    return testing::AssertionFailure() << "it still runs after:\n" << Output();
  }
  if (Wait() == code) return Says(saying);
  return testing::AssertionFailure() << "exit code " << Wait() << " after:\n" << Output();
}

}  // namespace moed::test
