#include "moed/models/placement.h"

#include "absl/strings/str_replace.h"
#include "moed/models/checkpoint.h"
#include "moed/models/read_file.h"
#include "moed/tests/models/support.h"

namespace moed::model_tests {
namespace {

using testing::ElementsAre;

// As the first release wrote it. Never change this file: add another for each new version.
std::string VersionOnePath() { return SourcePath("tests/cases/placements/granite-v1.json"); }

absl::StatusOr<ExpertPlacement> VersionOneWith(const std::string& from, const std::string& to) {
  return ExpertPlacement::Parse(
      absl::StrReplaceAll(Value(ReadFile(VersionOnePath())), {{from, to}}));
}

TEST(Placement, AVersionOneFileOpensForItsCheckpoint) {
  const ExpertPlacement placement = Value(ExpertPlacement::Read(VersionOnePath()));
  const Checkpoint granite =
      Value(Checkpoint::Open(SourcePath("tests/cases/layers/granite/model")));
  EXPECT_EQ(placement.CheckMadeFor(Value(granite.Fingerprint()), 2), absl::OkStatus());
  EXPECT_THAT(Value(placement.ExpertsOf(0, 10, 0)), ElementsAre(1, 4, 9));
  EXPECT_THAT(Value(placement.ExpertsOf(0, 10, 1)), ElementsAre(0, 2, 3, 5, 6, 7, 8));
  EXPECT_THAT(Value(placement.ExpertsOf(1, 10, 0)), ElementsAre(0, 2, 3, 5, 7, 8));
  EXPECT_THAT(Value(placement.ExpertsOf(1, 10, 1)), ElementsAre(1, 2, 4, 6, 7, 9));
}

TEST(Placement, WhatIsWrittenIsReadBack) {
  const ExpertPlacement placement = {"a \"b\"", {{3, 2, {{0, 1}, {}, {1}}}, {7, 1, {{}, {}, {0}}}}};
  EXPECT_EQ(Value(ExpertPlacement::Parse(placement.ToJson())), placement);
}

TEST(Placement, AFileThatAnEditorSavedMeansTheSame) {
  const ExpertPlacement clean = Value(ExpertPlacement::Read(VersionOnePath()));
  EXPECT_EQ(Value(VersionOneWith("\n", "\r\n")), clean);
  EXPECT_EQ(Value(VersionOneWith("{\n", "\xEF\xBB\xBF{\n")), clean);
  EXPECT_EQ(Value(VersionOneWith("[1, 4, 9]", "[9, 1.0, 4]")), clean);
}

TEST(Placement, OneForAnotherModelOrPoolIsRefused) {
  const ExpertPlacement placement = Value(ExpertPlacement::Read(VersionOnePath()));
  EXPECT_TRUE(IsInvalid(placement.CheckMadeFor("0123", 2), "was made for another model"));
  EXPECT_TRUE(IsInvalid(placement.CheckMadeFor(placement.fingerprint, 3), "2 shards, not for 3"));
  EXPECT_TRUE(IsInvalid(placement.ExpertsOf(2, 10, 0), "does not place layer 2"));
  EXPECT_TRUE(IsInvalid(placement.ExpertsOf(1, 12, 0), "is 10, but the checkpoint has 12"));
  EXPECT_TRUE(IsInvalid(placement.ExpertsOf(1, 10, 2), "has no shard 2"));
}

TEST(Placement, AFaultIsNamed) {
  for (const auto& [from, to, words] : std::vector<std::array<std::string, 3>>{
           {"[1, 4, 9]", "[1, 9]", "layer 0: no shard holds expert 4"},
           {"[1, 4, 9]", "[1, 4, 9, 4]", "layer 0: shard 0: lists expert 4 twice"},
           {"[1, 4, 9]", "[1, 4, 10]", "an expert: is 10, expected a whole number from 0 to 9"},
           {"[1, 4, 9]", "[1, 4, 9, -1]", "an expert: is -1"},
           {"[1, 4, 9]", "[1, 4, 9, 18446744073709551615]", "an expert: is 18446744073709551615"},
           {"[1, 4, 9]", "[1, 4, 9.5]", "an expert: is 9.5"},
           {"[1, 4, 9]", "\"1-9\"", "shard 0: experts: is \"1-9\", expected a list"},
           {"[1, 4, 9]", "[1, 4], [9]", "layer 1: has 2 shards, but layer 0 has 3"},
           {"[1, 4, 9]", "[1, 4, 9", "is not JSON"},
           {"\"index\": 1", "\"index\": 0", "lists layer 0 twice"},
           {"\"index\": 1", "\"layer\": 1", "layers[1]: index: is missing"},
           {"\"version\": 1", "\"version\": 2",
            "version: is 2, but this release reads only up to 1"},
           {"\"fingerprint\"", "\"model\"", "fingerprint: is missing"},
           {"moed-placement", "other", "format: is \"other\""},
       }) {
    EXPECT_TRUE(IsInvalid(VersionOneWith(from, to), words));
  }
  const std::string config = SourcePath("tests/cases/layers/granite/model/config.json");
  EXPECT_TRUE(IsInvalid(ExpertPlacement::Read(config), config + ": format: is missing"));
  EXPECT_TRUE(IsInvalid(ExpertPlacement::Parse("[]"), "format: is missing"));
}

}  // namespace
}  // namespace moed::model_tests
