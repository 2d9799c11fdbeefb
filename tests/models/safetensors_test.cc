#include "moed/models/safetensors.h"

#include <unistd.h>

#include "moed/models/read_file.h"
#include "moed/tests/models/support.h"

namespace moed::model_tests {
namespace {

std::string Entry(const std::string& name, const std::string& shape, const std::string& range,
                  const std::string& dtype = "U8") {
  return "\"" + name + R"(": {"dtype": ")" + dtype + R"(", "shape": )" + shape +
         R"(, "data_offsets": )" + range + "}";
}

TEST(Safetensors, EveryCutIsAnError) {
  const std::string bytes =
      Value(ReadFile(SourcePath("tests/cases/routers/mixtral/want.safetensors")));
  EXPECT_EQ(Value(ParseSafetensors(bytes)).size(), 2);
  EXPECT_TRUE(IsInvalid(ParseSafetensors(""), "is empty"));
  for (size_t size = 1; size < bytes.size(); ++size) {
    EXPECT_TRUE(IsInvalid(ParseSafetensors(bytes.substr(0, size)), "is cut short")) << size;
  }
}

TEST(Safetensors, NamesWhatIsMalformed) {
  const std::string first = Entry("a", "[2]", "[0, 2]") + ", ";
  for (const auto& [members, words] : std::map<std::string, std::string>{
           {"not json", "not valid JSON"},
           {R"("a": 1)", "tensor a has no dtype"},
           {R"("a": )" + std::string(100000, '[') + std::string(100000, ']'), "has no dtype"},
           {Entry("a", "[-4]", "[0, 4]"), "has no shape"},
           {Entry("a", "[[4]]", "[0, 4]"), "has no shape"},
           {Entry("a", "4", "[0, 4]"), "has no shape"},
           {Entry("a", "[4.5]", "[0, 4]"), "has no shape"},
           {Entry("a", "[4]", "[4, 0]"), "has no data_offsets"},
           {Entry("a", "[4]", "[0]"), "has no data_offsets"},
           {Entry("a", "[4]", "[0, 4]", "F32"), "not the size of F32 [4]"},
           {Entry("a", "[4611686018427387905, 4]", "[0, 4]"), "not the size of U8"},
           {Entry("a", "[1]", "[0, 18446744073709551615]", "F128"), "is cut short"},
           {Entry("a", "[8]", "[0, 8]", "F4"), "which is not the size of F4 [8]"},
           {Entry("a", "[11]", "[0, 8]", "F6_E2M3"), "which is not the size of F6_E2M3 [11]"},
           {Entry("a", "[2]", "[0, 2]"), "2 bytes after its last tensor"},
           {first + Entry("b", "[3]", "[1, 4]"), "tensor b starts at byte 1"},
           {first + Entry("b", "[1]", "[3, 4]"), "tensor b starts at byte 3"},
           {first + Entry("a", "[2]", "[2, 4]"), "two tensors named a"},
       }) {
    EXPECT_TRUE(IsInvalid(ParseSafetensors(SafetensorsBytes("{" + members + "}", "1234")), words))
        << members.substr(0, 100);
  }
  EXPECT_TRUE(IsInvalid(ParseSafetensors("version https://git-lfs"), "Git LFS pointer"));
  EXPECT_TRUE(IsInvalid(ParseSafetensors("token,logit\n0,1\n"), "is not a safetensors file"));
  EXPECT_TRUE(IsInvalid(ParseSafetensors(SafetensorsBytes(" [[1]]", "")), "not valid JSON"));
}

TEST(Safetensors, TakesWhiteSpaceMetadataAndAnyDtype) {
  const std::string header =
      " \n\t"
      R"({"__metadata__": {"shape": "any"}, )" +
      Entry("complex", "[1]", "[0, 8]", "C64") + ", " + Entry("long", "[2147483648, 0]", "[8, 8]") +
      "}  ";
  StoredTensors tensors = Value(ParseSafetensors(SafetensorsBytes(header, "12345678")));
  ASSERT_EQ(tensors.size(), 2);
  EXPECT_EQ(tensors["complex"].dtype, "C64");
  EXPECT_EQ(tensors["complex"].offset, 8 + header.size());
  EXPECT_THAT(tensors["long"].shape, testing::ElementsAre(2147483648, 0));
}

TEST(Safetensors, ReadsAFileOrAPipe) {
  const std::string bytes = SafetensorsBytes(
      "{" + Entry("a", "[1]", "[3, 4]") + ", " + Entry("b", "[3]", "[0, 3]") + "}", "1234");
  const Folder folder;
  int ends[2];
  ASSERT_EQ(pipe(ends), 0);
  ASSERT_EQ(write(ends[1], bytes.data(), bytes.size()), bytes.size());
  close(ends[1]);
  for (const std::string& path : {folder.Write("a", bytes), "/dev/fd/" + std::to_string(ends[0])}) {
    const SafetensorsFile file = Value(SafetensorsFile::Open(path));
    EXPECT_EQ(file.DataOf(file.tensors().at("a")), "4") << path;
    EXPECT_EQ(file.DataOf(file.tensors().at("b")), "123") << path;
  }
  close(ends[0]);
  const std::string cut = folder.Write("cut", bytes.substr(0, bytes.size() - 1));
  EXPECT_TRUE(IsInvalid(SafetensorsFile::Open(cut), cut + ": is cut short"));
}

}  // namespace
}  // namespace moed::model_tests
