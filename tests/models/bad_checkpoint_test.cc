#include <sys/stat.h>

#include "moed/tests/models/draft.h"

namespace moed::model_tests {
namespace {

constexpr char kIndex[] = "model.safetensors.index.json";
constexpr char kPointer[] = "version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 9\n";

// Mixtral in the shards "0" and "1".
class BadFiles : public testing::Test {
 protected:
  BadFiles() { Draft::OfCase("mixtral").Save(folder_, 2); }
  absl::Status Open() const { return Checkpoint::Open(folder_.Path("")).status(); }
  testing::AssertionResult IsMissing(const std::string& words) const {
    return HasError(Open(), absl::StatusCode::kNotFound, words);
  }

  const Folder folder_;
};

TEST_F(BadFiles, AShardIsMissing) {
  const std::string path = folder_.Path("1");
  std::filesystem::remove(path);
  EXPECT_TRUE(IsMissing(path + ": is missing, but model.safetensors.index.json names it"));
  std::filesystem::create_symlink("../blobs/gone", path);
  EXPECT_TRUE(IsMissing(path + ": is missing"));
}

TEST_F(BadFiles, AShardIsCutOrIsSomethingElse) {
  const std::string path = folder_.Path("1");
  std::filesystem::resize_file(path, std::filesystem::file_size(path) - 1);
  EXPECT_TRUE(IsInvalid(Open(), path + ": is cut short"));
  folder_.Write("1", "");
  EXPECT_TRUE(IsInvalid(Open(), path + ": is empty"));
  std::filesystem::remove(path);
  ASSERT_EQ(mkfifo(path.c_str(), 0600), 0);
  EXPECT_TRUE(IsInvalid(Open(), path + ": is not a regular file"));
}

TEST_F(BadFiles, AnyFileMayBeAGitLfsPointer) {
  for (const std::string name : {"1", kIndex, "config.json"}) {
    folder_.Write(name, kPointer);
    EXPECT_TRUE(IsInvalid(Open(), folder_.Path(name) + ": "));
    EXPECT_TRUE(IsInvalid(Open(), "Git LFS pointer"));
  }
}

TEST_F(BadFiles, TwoShardsHaveOneName) {
  DraftTensors second = ReadTensors(folder_.Path("1"));
  const auto [name, tensor] = *ReadTensors(folder_.Path("0")).begin();
  second[name] = tensor;
  folder_.Write("1", FileBytes(second));
  EXPECT_TRUE(IsInvalid(
      Open(), folder_.Path("1") + ": has tensor " + name + ", and so has " + folder_.Path("0")));
}

TEST_F(BadFiles, TheIndexIsWrong) {
  for (const auto& [index, words] : std::map<std::string, std::string>{
           {"{", "index.json: is not JSON"},
           {"[]", "index.json: has no weight_map"},
           {R"({"weight_map": {}})", "index.json: has no weight_map"},
           {R"({"weight_map": {"a": 1}})", "gives no file for tensor a"},
           {R"({"weight_map": {"a": "x/../../0"}})", "is not in its folder"},
           {R"({"weight_map": {"a": "0"}})", "0: has no tensor a, but the index says"},
       }) {
    folder_.Write(kIndex, index);
    EXPECT_TRUE(IsInvalid(Open(), words)) << index;
  }
}

TEST_F(BadFiles, TheFolderIsNoCheckpoint) {
  EXPECT_TRUE(IsInvalid(Checkpoint::Open(folder_.Path("config.json")), "expected the folder"));
  std::filesystem::remove(folder_.Path(kIndex));
  EXPECT_TRUE(IsMissing("has neither model.safetensors nor"));
  std::filesystem::remove(folder_.Path("config.json"));
  EXPECT_TRUE(IsMissing("config.json"));
}

TEST(BadTensors, EachOneThatIsMissingOrMisshapenIsNamed) {
  for (const std::string model : {"deepseek-v3-fp8", "gpt-oss-mxfp4", "granite", "mixtral"}) {
    Draft draft = Draft::OfCase(model);
    const std::string block = Value(Value(draft.Open()).Layer(1)).prefix + ".";
    std::erase_if(draft.tensors,
                  [&](const auto& named) { return !named.first.starts_with(block); });
    ASSERT_GE(draft.tensors.size(), 3);
    for (const auto& [name, tensor] : DraftTensors(draft.tensors)) {
      // The first expert and the last stand for the others.
      const size_t experts = name.find(".experts.");
      if (experts != std::string::npos && name[experts + 9] > '0' && name[experts + 9] < '7')
        continue;
      draft.tensors[name].shape.push_back(1);
      EXPECT_TRUE(IsInvalid(draft.Check(), "model.safetensors: tensor " + name + " has shape"));
      draft.tensors.erase(name);
      EXPECT_TRUE(IsInvalid(draft.Check(), "tensor " + name + " is missing"));
      draft.tensors[name] = tensor;
    }
  }
}

TEST(BadTensors, OneThatNothingReadsIsNamed) {
  for (const std::string name :
       {"experts.3.w1.weight_scale_inv", "experts.3.w2.bias", "experts.8.w1.weight",
        "experts.gate_up_proj", "gate.bias", "e_score_correction_bias",
        "shared_experts.up_proj.weight", "experts.post_expert_norm.weight"}) {
    Draft draft = Draft::OfCase("mixtral");
    draft.tensors["model.layers.1.block_sparse_moe." + name] = Floats({1}, {1});
    EXPECT_TRUE(IsInvalid(draft.Check(), name + " is part of the MoE block, but moed would not"));
    EXPECT_EQ(draft.Check(0), absl::OkStatus());
  }
}

TEST(BadTensors, ADtypeIsUnknownOrDiffers) {
  const std::string expert = "model.layers.1.block_sparse_moe.experts.";
  for (const auto& [name, dtype, words] :
       {std::tuple("0.w1.weight", "I16", "0.w1.weight is I16, expected BF16, F16, F32, FP8"),
        {"5.w3.weight", "F16", "5.w3.weight is F16, expected BF16"}}) {
    Draft draft = Draft::OfCase("mixtral");
    draft.tensors.at(expert + name).dtype = dtype;
    EXPECT_TRUE(IsInvalid(draft.Check(), words));
  }
  Draft draft = Draft::OfCase("granite");
  draft.tensors.at("model.layers.1.block_sparse_moe.output_linear.weight").dtype = "F16";
  EXPECT_TRUE(IsInvalid(draft.Check(), "is f16, but the expert's other weights are bf16"));
}

TEST(BadTensors, ALayerThatLostItsBlockIsNotTakenForDense) {
  Draft draft = Draft::OfCase("qwen3-moe");
  const auto erase = [&](const std::string& start) {
    std::erase_if(draft.tensors, [&](const auto& named) { return named.first.starts_with(start); });
  };
  for (const std::string start :
       {"model.layers.0.mlp.experts.", "model.layers.0.mlp.", "model.layers.0."}) {
    erase(start);
    EXPECT_THAT(Value(draft.Open()).moe_layers(), testing::Contains(0));
    EXPECT_TRUE(IsInvalid(draft.Check(0), "is missing"));
  }

  erase("model.layers.");
  EXPECT_TRUE(IsInvalid(draft.Open(), "has no layer with experts"));
}

TEST(BadConfig, NamesTheSetting) {
  for (const auto& [change, words] : std::map<std::string, std::string>{
           {R"({"quantization_config": {"quant_method": "bitsandbytes"}})",
            "config.json: quantization_config.quant_method: is bitsandbytes"},
           {R"({"quantization_config": {"weight_block_size": [64, 64]}})", "weight_block_size"},
           {R"({"hidden_act": "tanh"})", "config.json: hidden_act: is tanh"},
           {R"({"hidden_size": null})", "hidden_size: is missing"},
           {R"({"hidden_size": 16777216, "moe_intermediate_size": 16777216})",
            "has shape [8, 256]"},
           {R"({"n_shared_experts": 2})", "has shape [256, 256], expected [512, 256]"},
           {R"({"n_shared_experts": 0})", "shared_experts.down_proj.weight is part of"},
           {R"({"n_shared_experts": 1000000000})", "n_shared_experts: is 1000000000"},
           {R"({"n_routed_experts": 1000000000})", "at most 4096 experts"},
           {R"({"mlp_bias": true})", "shared_experts.gate_proj.bias is missing"},
           {R"({"model_type": "llama"})", "is not a MoE model"},
           {R"({"model_type": "switch_transformers"})", "switch_transformers: its router drops"},
       }) {
    static const Draft good = Draft::OfCase("deepseek-v3-fp8");
    Draft draft = good;
    draft.config.merge_patch(nlohmann::json::parse(change));
    EXPECT_TRUE(IsInvalid(draft.Check(), words)) << change;
  }
}

TEST(BadLayer, IsDenseOrOutOfRange) {
  const Checkpoint checkpoint = Value(Checkpoint::Open(CaseModel("deepseek-v3-fp8")));
  EXPECT_TRUE(IsInvalid(checkpoint.Layer(0), "layer 0 is dense; the layers with experts are 1"));
  for (const int index : {-1, 2, INT32_MAX}) {
    EXPECT_TRUE(IsInvalid(checkpoint.Layer(index), std::to_string(index) + " is out of range"));
  }
}

}  // namespace
}  // namespace moed::model_tests
