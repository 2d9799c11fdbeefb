// The cases with outside answers in tests/cases, through moectl and a server.

#include <algorithm>
#include <cmath>

#include "moed/client/cpp/tensors.h"
#include "moed/models/read_file.h"
#include "moed/tests/client/served_test.h"
#include "nlohmann/json.hpp"

namespace moed::client_tests {
namespace {

using nlohmann::json;
using testing::ElementsAreArray;

constexpr double kWeightTolerance = 1e-5;

// Each token's (id, weight) pairs, sorted by id.
std::vector<std::pair<int64_t, float>> SortedChoices(Tensors tensors) {
  const std::vector<int64_t> ids = Value(ToInts(tensors["ids"]));
  const std::vector<float> weights = Value(ToFloats(tensors["weights"]));
  std::vector<std::pair<int64_t, float>> choices(ids.size());
  for (size_t i = 0; i < ids.size(); ++i) choices[i] = {ids[i], weights.at(i)};
  for (auto row = choices.begin(); row != choices.end(); row += tensors["ids"].shape(1)) {
    std::sort(row, row + tensors["ids"].shape(1));
  }
  return choices;
}

void ExpectSameChoices(const Tensors& got_tensors, const Tensors& want_tensors) {
  const auto got = SortedChoices(got_tensors);
  const auto want = SortedChoices(want_tensors);
  ASSERT_FALSE(want.empty());
  ASSERT_EQ(got.size(), want.size());
  for (size_t i = 0; i < want.size(); ++i) {
    ASSERT_EQ(got[i].first, want[i].first) << "slot " << i;
    ASSERT_NEAR(got[i].second, want[i].second, kWeightTolerance * want[i].second) << "slot " << i;
  }
}

TEST_P(ServedTest, EveryModelRoutesAsInTransformers) {
  int models = 0;
  for (const auto& entry : std::filesystem::directory_iterator(SourcePath("tests/cases/routers"))) {
    const std::string folder = entry.path();
    SCOPED_TRACE(folder);
    const Outcome outcome =
        RunOp("route", {"--model", folder + "/config.json", "--in", folder + "/in.safetensors"});
    EXPECT_TRUE(Succeeded(outcome));
    // No warning: a case has just those tensors that the model is said to need.
    EXPECT_EQ(outcome.err, "");
    ExpectSameChoices(LoadTensors(out_path()), LoadTensors(folder + "/want.safetensors"));
    ++models;
  }
  EXPECT_GE(models, 70);
}

// JSON has no NaN or infinity, so the file has those as strings.
double NumberOf(const json& value) {
  return value.is_string() ? std::stod(value.get<std::string>()) : value.get<double>();
}

v1::Tensor TensorOf(const json& description) {
  const auto shape = description.at("shape").get<std::vector<int>>();
  const json& values = description.at("values");
  if (description.at("dtype") == "I32") return I32Tensor(shape, values.get<std::vector<int32_t>>());
  std::vector<float> floats;
  for (const json& value : values) floats.push_back(NumberOf(value));
  if (description.at("dtype") == "BF16") return Bf16Tensor(shape, floats);
  EXPECT_EQ(description.at("dtype"), "F32");
  return F32Tensor(shape, floats);
}

void ExpectTensor(const v1::Tensor& got, const json& want, double tolerance) {
  ASSERT_EQ(DtypeName(got.dtype()), want.at("dtype").get<std::string>());
  ASSERT_THAT(got.shape(), ElementsAreArray(want.at("shape").get<std::vector<int>>()));
  const json& values = want.at("values");
  if (got.dtype() == v1::DTYPE_I32) {
    EXPECT_EQ(Value(ToInts(got)), values.get<std::vector<int64_t>>());
    return;
  }
  const std::vector<float> floats = Value(ToFloats(got));
  ASSERT_EQ(floats.size(), values.size());
  for (size_t i = 0; i < floats.size(); ++i) {
    EXPECT_NEAR(floats[i], NumberOf(values[i]), tolerance * std::abs(NumberOf(values[i]))) << i;
  }
}

TEST_P(ServedTest, EveryFaultGetsItsAnswer) {
  const json faults = json::parse(Value(ReadFile(SourcePath("tests/cases/faults.json"))));
  ASSERT_FALSE(faults.empty());
  for (const json& fault : faults) {
    SCOPED_TRACE(fault.at("name").get<std::string>());
    Tensors inputs;
    for (const auto& input : fault.at("in").items()) inputs[input.key()] = TensorOf(input.value());
    const std::vector<std::string> flags = {"--options", fault.at("options").dump(), "--in",
                                            scratch().Save("in", inputs)};
    if (fault.contains("error")) {
      EXPECT_TRUE(FailedWith(RunOp(fault.at("op"), flags), fault.at("error")));
      continue;
    }
    Tensors outputs = OutputsOf(fault.at("op"), flags);
    for (const auto& want : fault.at("want").items()) {
      SCOPED_TRACE(want.key());
      ExpectTensor(outputs[want.key()], want.value(),
                   want.key() == "weights" ? kWeightTolerance : 0);
    }
  }
}

}  // namespace
}  // namespace moed::client_tests
