// Where moectl's --out may lead, and how much of --in it reads.

#include <filesystem>

#include "absl/strings/str_cat.h"
#include "moed/client/cpp/tensors.h"
#include "moed/models/read_file.h"
#include "moed/tests/client/support.h"

namespace moed::client_tests {
namespace {

class MoectlFiles : public testing::Test {
 protected:
  void SetUp() override {
    server_ = Value(ServerProcess::Start(scratch_.Path("socket"), {kNoDrain}));
    ASSERT_NE(server_, nullptr);
    scratch_.Save("in", {{"logits", F32Tensor({1, 2}, {0, 1})}});
    ASSERT_TRUE(Succeeded(Run("route --out=plain")));
    answer_ = Read("plain");
  }

  // In the scratch folder, where `route` is a moectl command that lacks only --out.
  Outcome Run(const std::string& script, std::vector<std::string> command = {}) const {
    command.insert(
        command.end(),
        {"sh", "-ec",
         absl::StrCat("cd ", scratch_.Path(""), "; route() { \"$0\" route --server=socket --in=in ",
                      R"(--options='{"router": {"top_k": 1}}' "$@"; }; )", script),
         ProgramPath("moectl")});
    return RunProgram(command);
  }
  std::string Read(const std::string& name) const { return Value(ReadFile(scratch_.Path(name))); }
  const Scratch& scratch() const { return scratch_; }
  const std::string& answer() const { return answer_; }

 private:
  Scratch scratch_;
  std::unique_ptr<ServerProcess> server_;
  std::string answer_;
};

TEST_F(MoectlFiles, OutGoesToARedirectedStandardOutput) {
  EXPECT_EQ(Run("route --out=/dev/stdout").out, answer());
  EXPECT_TRUE(Succeeded(Run("printf old >log; route --out=/dev/fd/1 >>log")));
  EXPECT_EQ(Read("log"), "old" + answer());

  const Outcome timed = Run(R"(route --out=/dev/stdout --options='{"timed": true}' | cat)");
  EXPECT_EQ(timed.out, answer());
  EXPECT_THAT(timed.err, testing::HasSubstr("compute_us"));
}

TEST_F(MoectlFiles, OutFollowsADanglingLink) {
  EXPECT_TRUE(Succeeded(Run("mkdir a; ln -s new a/near; ln -s a/near link; route --out=link")));
  EXPECT_EQ(Read("a/new"), answer());
  EXPECT_TRUE(std::filesystem::is_symlink(scratch().Path("link")));
  EXPECT_TRUE(FailedWith(Run("ln -s loop loop; route --out=loop"), "loop: cannot write"));
}

TEST_F(MoectlFiles, OutWritesIntoABindMountedFile) {
  const std::vector<std::string> own_mounts = {"unshare", "-Urm"};
  if (!Succeeded(Run("true", own_mounts))) GTEST_SKIP() << "no mount namespace can be made";
  scratch().Write("outside", std::string(4096, 'x'));
  EXPECT_TRUE(
      Succeeded(Run("touch inside; mount --bind outside inside; route --out=inside", own_mounts)));
  EXPECT_EQ(Read("outside"), answer());
  EXPECT_EQ(Run("ls -A | grep moectl").out, "");
}

TEST_F(MoectlFiles, ATensorThatIsNotSentTakesNoMemory) {
  const std::string header = SafetensorsBytes(
      R"({"other": {"dtype": "U8", "shape": [8589934592], "data_offsets": [0, 8589934592]}})", "");
  std::filesystem::resize_file(scratch().Write("large", header), header.size() + (8ULL << 30));
  // A sanitizer needs more address space than any such limit leaves.
  if (!Succeeded(Run("ulimit -d 2000000; route --out=out"))) GTEST_SKIP() << "cannot limit memory";
  EXPECT_TRUE(Succeeded(Run("ulimit -d 2000000; route --in=large --out=out")));
  EXPECT_EQ(Read("out"), answer());
}

}  // namespace
}  // namespace moed::client_tests
