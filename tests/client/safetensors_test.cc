#include "moed/client/cli/safetensors.h"

#include <sys/resource.h>

#include <csignal>

#include "moed/client/cpp/tensors.h"
#include "moed/models/read_file.h"
#include "moed/tests/client/support.h"

namespace moed::client_tests {
namespace {

namespace fs = std::filesystem;

TEST(Safetensors, WhatIsWrittenIsReadBack) {
  const Scratch scratch;
  const Tensors tensors = {{"bytes", RawTensor(v1::DTYPE_F8_E4M3, {3}, "abc")},
                           {"empty", Bf16Tensor({0, 8}, {})},
                           {"scalar", F32Tensor({}, {1.5})},
                           {"wide", I64Tensor({1, 2}, {-1, 5})}};
  const std::string path = scratch.Save("a", tensors);
  Tensors read = LoadTensors(path);
  ASSERT_EQ(read.size(), tensors.size());
  for (const auto& [name, tensor] : tensors) EXPECT_EQ(OneLine(read[name]), OneLine(tensor));
  EXPECT_EQ(Value(ReadFile(path)).find(tensors.at("wide").data()) % 8, 0);
}

TEST(Safetensors, AFileCountsE2m1ValuesAndTheApiPairs) {
  const Scratch scratch;
  const v1::Tensor pairs = RawTensor(v1::DTYPE_F4_E2M1_X2, {1, 2}, "\x97\x52");
  const v1::Tensor scales = RawTensor(v1::DTYPE_F8_E8M0, {2}, "\x7E\x81");
  const std::string path = scratch.Save("a", {{"pairs", pairs}, {"scales", scales}});
  EXPECT_THAT(Value(ReadFile(path)), testing::HasSubstr(R"("dtype":"F4","shape":[1,4])"));
  Tensors read = LoadTensors(path);
  EXPECT_EQ(OneLine(read["pairs"]), OneLine(pairs));
  EXPECT_THAT(Value(ToFloats(read["pairs"])), testing::ElementsAre(6, -0.5, 1, 3));
  EXPECT_THAT(Value(ToFloats(read["scales"])), testing::ElementsAre(0.5, 4));
  EXPECT_TRUE(IsInvalid(cli::ToTensor({"F4", {2, 1}}, "a"), "even last size"));
}

TEST(Safetensors, WhatMoedCannotTakeIsAnErrorOnlyWhenUsed) {
  EXPECT_TRUE(IsInvalid(cli::ToTensor({"C64", {1}}, "12345678"), "dtype C64"));
  EXPECT_TRUE(IsInvalid(cli::ToTensor({"U8", {2147483648, 0}}, ""), "2147483648"));
}

TEST(Safetensors, WritingFollowsALinkAndKeepsPermissions) {
  const Scratch scratch;
  const std::string target = scratch.Write("target", "old");
  fs::permissions(target, fs::perms::owner_read | fs::perms::owner_write);
  fs::create_symlink(target, scratch.Path("link"));
  EXPECT_TRUE(fs::is_symlink(scratch.Save("link", {{"a", I32Tensor({1}, {1})}})));
  EXPECT_TRUE(LoadTensors(target).contains("a"));
  EXPECT_EQ(fs::status(target).permissions(), fs::perms::owner_read | fs::perms::owner_write);
}

TEST(Safetensors, AWriteThatFailsHalfwayLeavesTheOldFileAndNoOther) {
  const Scratch scratch;
  const std::string path = scratch.Write("out", "old");
  const v1::Tensor large = RawTensor(v1::DTYPE_U8, {8192}, std::string(8192, 'x'));
  rlimit usual = {};
  getrlimit(RLIMIT_FSIZE, &usual);
  const rlimit full_disk = {4096, usual.rlim_max};
  const auto handler = std::signal(SIGXFSZ, SIG_IGN);
  setrlimit(RLIMIT_FSIZE, &full_disk);
  const absl::Status status = cli::WriteSafetensors(path, {{"large", &large}});
  setrlimit(RLIMIT_FSIZE, &usual);
  std::signal(SIGXFSZ, handler);

  EXPECT_THAT(status.ToString(), testing::HasSubstr(path + ": cannot write"));
  EXPECT_EQ(Value(ReadFile(path)), "old");
  EXPECT_EQ(std::distance(fs::directory_iterator(scratch.Path("")), {}), 1);
}

}  // namespace
}  // namespace moed::client_tests
