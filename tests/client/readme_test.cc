// Runs the README's grpcurl call as a reader would, and compares it with the output shown there.

#include <cmath>

#include "absl/strings/str_replace.h"
#include "moed/client/cpp/client.h"
#include "moed/models/read_file.h"
#include "moed/tests/client/served_test.h"
#include "nlohmann/json.hpp"

namespace moed::client_tests {
namespace {

using nlohmann::json;

// The content of the first fenced block in `text` that opens with `fence` and then `start`. `text`
// is left at what follows the block.
std::string TakeBlock(std::string& text, const std::string& fence, const std::string& start) {
  const size_t opening = text.find(fence + "\n" + start);
  if (opening == std::string::npos) return "";
  const size_t begin = opening + fence.size() + 1;
  const size_t end = text.find("```", begin);
  std::string block = text.substr(begin, end - begin);
  text.erase(0, end);
  return block;
}

// A weight's last digits depend on the device.
void ExpectSameAnswer(const json& got_answer, const json& shown_answer) {
  const json got = got_answer.flatten();
  const json shown = shown_answer.flatten();
  ASSERT_EQ(got.size(), shown.size()) << got_answer;
  for (const auto& item : shown.items()) {
    ASSERT_TRUE(got.contains(item.key())) << item.key();
    if (item.value().is_number()) {
      const double want = item.value();
      EXPECT_NEAR(got[item.key()].get<double>(), want, 1e-5 * std::abs(want)) << item.key();
    } else {
      EXPECT_EQ(got[item.key()], item.value()) << item.key();
    }
  }
}

TEST_P(ServedTest, TheReadmesGrpcurlCallGivesTheAnswerShown) {
  std::string readme = Value(ReadFile(SourcePath("README.md")));
  std::string command = TakeBlock(readme, "```sh", "grpcurl");
  const json shown = json::parse(TakeBlock(readme, "```json", "{"), nullptr, false);
  ASSERT_TRUE(shown.contains("ids") && shown.contains("weights")) << "no answer after the call";
  ASSERT_EQ(absl::StrReplaceAll({{kDefaultServer, address()}}, &command), 1) << command;
  if (!Succeeded(RunProgram({"grpcurl", "-version"}))) GTEST_SKIP() << "grpcurl is not in PATH";

  const Outcome outcome = RunProgram({"sh", "-c", command});
  ASSERT_TRUE(Succeeded(outcome));
  ExpectSameAnswer(json::parse(outcome.out), shown);
}

}  // namespace
}  // namespace moed::client_tests
