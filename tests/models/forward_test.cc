// From a checkpoint's files to transformers' answer.

#include <cmath>

#include "absl/strings/str_cat.h"
#include "moed/kernels/core/status_macros.h"
#include "moed/tests/kernels/harness/device.h"
#include "moed/tests/models/draft.h"
#include "moed/tests/reference/host_tensor.h"
#include "moed/tests/reference/numbers.h"
#include "moed/tests/reference/random.h"

namespace moed::model_tests {
namespace {

using reference::HostTensor;

Tensor ViewOf(const DraftTensor& tensor) {
  const std::vector<int64_t> shape(tensor.shape.begin(), tensor.shape.end());
  return {tensor.data.data(), DTypeNamed(tensor.dtype), Shape(shape)};
}

absl::StatusOr<HostTensor> RunLayer(test::Device& device, const LoadedLayer& loaded,
                                    const Tensor& x) {
  const Forward::Options options = {.layer = loaded.layer.options};
  Forward::Inputs inputs = {.x = x, .layer = loaded.weights()};
  MOED_ASSIGN_OR_RETURN(Forward::Outputs outputs, Forward::Describe(options, inputs));
  MOED_RETURN_IF_ERROR(KeepOutputs(outputs));
  MOED_ASSIGN_OR_RETURN(const size_t scratch, WorkspaceBytes<Forward>(options, inputs, outputs));

  const size_t rows = (x.bytes() + 255) / 256 * 256;
  char* block = device.Arena(loaded.layer.bytes + 2 * rows + scratch);
  char* free = block + loaded.layer.bytes;
  inputs.layer = loaded.layer.WeightsAt(block);
  inputs.x.data = free;
  outputs.x.data = free + rows;
  MOED_RETURN_IF_ERROR(device.Copy(block, loaded.block.data(), loaded.layer.bytes));
  MOED_RETURN_IF_ERROR(device.Copy(inputs.x.data, x.data, x.bytes()));
  MOED_RETURN_IF_ERROR(device.Execute(test::Mode::kIndirect, [&](Context context) {
    context.workspace = free + 2 * rows;
    context.workspace_bytes = scratch;
    return Run<Forward>(options, inputs, outputs, context);
  }));
  HostTensor answer(outputs.x.dtype, outputs.x.shape);
  MOED_RETURN_IF_ERROR(device.Copy(answer.bytes().data(), outputs.x.data, outputs.x.bytes()));
  return answer;
}

// Of the worst token, so that one wrong choice shows.
double RelativeError(const HostTensor& got, const std::vector<double>& want) {
  const int64_t width = got.shape()[1];
  double worst = 0;
  for (int64_t first = 0; first < got.size(); first += width) {
    double error = 0;
    double norm = 0;
    for (int64_t i = first; i < first + width; ++i) {
      error += std::pow(got[i] - want.at(i), 2);
      norm += std::pow(want.at(i), 2);
    }
    if (std::isnan(error)) return INFINITY;
    worst = std::max(worst, std::sqrt(error / norm));
  }
  return worst;
}

class CheckpointForward : public testing::TestWithParam<DeviceKind> {
 protected:
  void SetUp() override {
    if (device_ == nullptr) GTEST_SKIP() << "no GPU";
  }
  test::Device* device_ = test::FindDevice(GetParam());
};

TEST_P(CheckpointForward, GivesTheAnswersOfTransformers) {
  for (const auto& [name, tolerance] : {std::pair("deepseek-v3-fp8", 7e-2),
                                        {"gpt-oss-mxfp4", 2e-2},
                                        {"granite", 1e-2},
                                        {"mixtral", 1e-2},
                                        {"qwen3-moe", 1e-2}}) {
    const LoadedLayer loaded(Value(Checkpoint::Open(CaseModel(name))), 1);
    const DraftTensor x = ReadTensors(CaseModel(name) + "/../in.safetensors").at("x");
    const DraftTensor want = ReadTensors(CaseModel(name) + "/../want.safetensors").at("x");
    const HostTensor got = Value(RunLayer(*device_, loaded, ViewOf(x)));
    ASSERT_EQ(got.shape(), ViewOf(want).shape) << name;
    EXPECT_LT(RelativeError(got, HostTensor(ViewOf(want)).Values()), tolerance) << name;
  }
}

// Each was packed by its format's own library, and answered by transformers on the weights that
// the library unpacked.
TEST_P(CheckpointForward, GivesTheAnswersOfEachFormatsLibrary) {
  std::vector<std::string> models = {CaseModel("deepseek-v3-int4"), CaseModel("qwen3-moe-nvfp4")};
  for (const auto& entry :
       std::filesystem::directory_iterator(SourcePath("tests/cases/quantized"))) {
    models.push_back(entry.path() / "model");
  }
  ASSERT_GT(models.size(), 10);
  for (const std::string& model : models) {
    SCOPED_TRACE(model);
    const Checkpoint checkpoint = Value(Checkpoint::Open(model));
    const LoadedLayer loaded(checkpoint, 1);
    const DraftTensor stored = ReadTensors(model + "/../in.safetensors").at("x");
    const HostTensor x(ViewOf(stored));
    const DraftTensor answer = ReadTensors(model + "/../want.safetensors").at("x");
    const std::vector<double> want = HostTensor(ViewOf(answer)).Values();
    EXPECT_LT(RelativeError(Value(RunLayer(*device_, loaded, x.view())), want), 2e-2);

    // In F32 the error is small enough to show a single wrong scale. Two shards share the work.
    const HostTensor wide = HostTensor::Of(DType::kF32, x.shape(), x.Values());
    LayerPart parts[] = {{{}, true}, {{}, false}};
    for (int id = 0; id < loaded.layer.num_experts; ++id) parts[id % 2].experts.push_back(id);
    HostTensor sum(DType::kF32, x.shape());
    for (const LayerPart& part : parts) {
      const HostTensor term = Value(RunLayer(*device_, {checkpoint, 1, 2, part}, wide.view()));
      for (int64_t i = 0; i < sum.size(); ++i) sum.Set(i, sum[i] + term[i]);
    }
    // Tensor cores round FP8 weights to BF16, as the first two cases' answers did their weights.
    const bool rounded = loaded.layer.format == "fp8" || model == models[0] || model == models[1];
    EXPECT_LT(RelativeError(sum, want), rounded ? 1e-2 : 5e-4);
  }
}

// An FP8 matrix whose blocks' scales lie up to 64 times apart, and the same values in F32.
void AddMatrix(const std::string& name, uint64_t out, uint64_t in, Draft& fp8, Draft& plain) {
  const uint64_t seed = fp8.tensors.size();
  DraftTensor weights = Noise("F8_E4M3", {out, in}, seed);
  const std::vector<uint64_t> blocks = {(out + 127) / 128, (in + 127) / 128};
  std::vector<float> scales;
  for (const char noise : Noise("U8", blocks, seed + 1).data) {
    scales.push_back(std::ldexp(1.0F, -3 - static_cast<uint8_t>(noise) % 7));
  }
  std::vector<float> values;
  for (uint64_t i = 0; i < out * in; ++i) {
    weights.data[i] &= static_cast<char>(0xBF);  // below 2, and no NaN
    values.push_back(reference::Decode(DType::kF8E4M3, static_cast<uint8_t>(weights.data[i])) *
                     scales[i / in / 128 * blocks[1] + i % in / 128]);
  }
  fp8.tensors[name] = weights;
  fp8.tensors[name + "_scale_inv"] = Floats(blocks, scales);
  plain.tensors[name] = Floats({out, in}, values);
}

TEST_P(CheckpointForward, Fp8WithShortBlocksEqualsItsValuesInF32) {
  Draft fp8 = Draft::OfCase("deepseek-v3-fp8");
  fp8.config["moe_intermediate_size"] = 320;
  std::erase_if(fp8.tensors, [](const auto& named) {
    return !named.first.starts_with("model.layers.1.mlp.gate.");
  });
  Draft plain = fp8;
  for (int expert = 0; expert <= 8; ++expert) {
    const std::string owner = expert < 8 ? absl::StrCat("model.layers.1.mlp.experts.", expert)
                                         : "model.layers.1.mlp.shared_experts";
    AddMatrix(owner + ".gate_proj.weight", 320, 256, fp8, plain);
    AddMatrix(owner + ".up_proj.weight", 320, 256, fp8, plain);
    AddMatrix(owner + ".down_proj.weight", 256, 320, fp8, plain);
  }
  const DraftTensor x = ReadTensors(CaseModel("deepseek-v3-fp8") + "/../in.safetensors").at("x");
  const HostTensor got = Value(RunLayer(*device_, {Value(fp8.Open()), 1}, ViewOf(x)));
  const HostTensor want = Value(RunLayer(*device_, {Value(plain.Open()), 1}, ViewOf(x)));
  EXPECT_LT(RelativeError(got, want.Values()), 7e-2);
}

// Ids 4 and 5 are zero experts.
Draft WithZeroExperts() {
  Draft draft{{{"model_type", "longcat_flash"},
               {"num_layers", 1},
               {"n_routed_experts", 4},
               {"zero_expert_num", 2},
               {"moe_topk", 3},
               {"hidden_size", 16},
               {"expert_ffn_hidden_size", 8}}};
  reference::Random random(1);
  const auto add = [&](const std::string& name, const Shape& shape) {
    draft.tensors["model.layers.0.mlp." + name] = {
        "F32", {shape.begin(), shape.end()}, random.Normal(DType::kF32, shape, 0.2).bytes()};
  };
  add("router.classifier.weight", {6, 16});
  add("router.e_score_correction_bias", {6});
  add("experts.gate_up_proj", {4, 16, 16});
  add("experts.down_proj", {4, 16, 8});
  return draft;
}

TEST_P(CheckpointForward, OnlyOnePartAddsTheZeroOrSharedExperts) {
  const auto check = [&](const Checkpoint& checkpoint, const std::vector<LayerPart>& parts) {
    const int index = checkpoint.moe_layers().front();
    const LoadedLayer whole(checkpoint, index);
    const HostTensor x = reference::Random(2).Normal(DType::kF32, {9, whole.layer.hidden_size});
    HostTensor sum(DType::kF32, x.shape());
    for (const LayerPart& part : parts) {
      const HostTensor term = Value(RunLayer(*device_, {checkpoint, index, 2, part}, x.view()));
      for (int64_t i = 0; i < sum.size(); ++i) sum.Set(i, sum[i] + term[i]);
    }
    EXPECT_LT(RelativeError(sum, Value(RunLayer(*device_, whole, x.view())).Values()), 1e-5);
  };
  const Checkpoint zeros = Value(WithZeroExperts().Open());
  check(zeros, {{{1, 3}, true}, {{0, 2}, false}, {{}, false}});
  check(zeros, {{{}, true}, {{0, 1, 2, 3}, false}});
  check(Value(Checkpoint::Open(CaseModel("deepseek-v3-fp8"))),
        {{{}, true}, {{0, 3, 7}, false}, {{1, 2, 4, 5, 6}, false}});
  EXPECT_TRUE(IsInvalid(zeros.Layer(0, LayerPart{{1, 4}}), "experts: has 4"));
  EXPECT_TRUE(IsInvalid(zeros.Layer(0, LayerPart{{1, 1}}), "experts: has 1"));
}

INSTANTIATE_TEST_SUITE_P(, CheckpointForward, testing::Values(DeviceKind::kCpu, DeviceKind::kCuda),
                         [](const auto& info) {
                           return info.param == DeviceKind::kCpu ? "cpu" : "cuda";
                         });

}  // namespace
}  // namespace moed::model_tests
