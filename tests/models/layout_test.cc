// What Checkpoint::Read makes of each way to store experts.

#include <atomic>
#include <cmath>
#include <cstring>
#include <fstream>
#include <utility>

#include "absl/strings/str_cat.h"
#include "moed/tests/models/draft.h"

namespace moed::model_tests {
namespace {

Draft OneLayer(const std::string& type, int experts, int hidden, int inner) {
  return {{{"model_type", type},
           {"num_hidden_layers", 1},
           {"num_experts", experts},
           {"num_experts_per_tok", 1},
           {"hidden_size", hidden},
           {"intermediate_size", inner},
           {"moe_intermediate_size", inner}}};
}

// Swaps the last two of three axes.
DraftTensor Transposed(const DraftTensor& tensor) {
  const uint64_t rows = tensor.shape[1];
  const uint64_t columns = tensor.shape[2];
  const size_t size = tensor.data.size() / (tensor.shape[0] * rows * columns);
  DraftTensor result = {tensor.dtype, {tensor.shape[0], columns, rows}, tensor.data};
  const char* from = tensor.data.data();
  char* to = result.data.data();
  for (uint64_t matrix = 0; matrix < tensor.shape[0]; ++matrix) {
    for (uint64_t row = 0; row < rows; ++row) {
      for (uint64_t column = 0; column < columns; ++column, from += size) {
        std::memcpy(to + ((matrix * columns + column) * rows + row) * size, from, size);
      }
    }
  }
  return result;
}

testing::AssertionResult Holds(const Tensor& tensor, const DraftTensor& want) {
  const bool same_shape =
      std::vector<uint64_t>(tensor.shape.begin(), tensor.shape.end()) == want.shape;
  if (!same_shape) return testing::AssertionFailure() << "the shape differs";
  if (NameOf(tensor.dtype) != want.dtype) return testing::AssertionFailure() << "the dtype differs";
  return testing::AssertionResult(BytesOf(tensor) == want.data) << "the bytes differ";
}

struct StackedFamily {
  std::string type;
  std::string block;
  std::string gate;
  bool transposed;
};

void ExpectStacksLoad(const StackedFamily& family, uint64_t experts, uint64_t hidden,
                      uint64_t inner, const std::string& dtype) {
  SCOPED_TRACE(absl::StrCat(family.type, " H ", hidden, " I ", inner, " ", family.transposed));
  const DraftTensor gate_up = Noise(dtype, {experts, 2 * inner, hidden}, 1);
  const DraftTensor down = Noise(dtype, {experts, hidden, inner}, 2);
  Draft draft = OneLayer(family.type, experts, hidden, inner);
  const std::string block = "model.layers.0." + family.block + ".";
  draft.tensors = {
      {block + family.gate + ".weight", Noise(dtype, {experts, hidden}, 3)},
      {block + "experts.gate_up_proj", family.transposed ? Transposed(gate_up) : gate_up},
      {block + "experts.down_proj", family.transposed ? Transposed(down) : down}};
  if (family.type == "llama4_text") {
    draft.tensors[block + "shared_expert.gate_proj.weight"] = Noise(dtype, {inner, hidden}, 4);
    draft.tensors[block + "shared_expert.up_proj.weight"] = Noise(dtype, {inner, hidden}, 5);
    draft.tensors[block + "shared_expert.down_proj.weight"] = Noise(dtype, {hidden, inner}, 6);
  }
  const LoadedLayer loaded(Value(draft.Open()), 0);
  EXPECT_FALSE(loaded.layer.options.experts.transposed);
  EXPECT_TRUE(Holds(loaded.weights().experts.gate_up.values, gate_up));
  EXPECT_TRUE(Holds(loaded.weights().experts.down.values, down));

  const LoadedLayer last(Value(draft.Open()), 0, 2, LayerPart{{static_cast<int>(experts) - 1}});
  const size_t bytes = down.data.size() / experts;
  EXPECT_TRUE(Holds(last.weights().experts.down.values,
                    {dtype, {1, hidden, inner}, down.data.substr(down.data.size() - bytes)}));
}

TEST(Layout, SquareStacksFollowTheFamilyAndNotTheShape) {
  for (const StackedFamily& family : {StackedFamily{"qwen3_moe", "mlp", "gate", false},
                                      {"llama4_text", "feed_forward", "router", true},
                                      {"qwen3_vl_moe_text", "mlp", "gate", true},
                                      {"qwen3_vl_moe_text", "mlp", "gate", false}}) {
    ExpectStacksLoad(family, 3, 72, 72, "BF16");
    ExpectStacksLoad(family, 3, 72, 36, "F16");
    ExpectStacksLoad(family, 3, 72, 130, "F32");
  }
}

TEST(Layout, AMatrixMayTakeSeveralPieces) {
  ExpectStacksLoad({"qwen3_moe", "mlp", "gate", false}, 1, 1030, 1100, "F32");
  ExpectStacksLoad({"qwen3_vl_moe_text", "mlp", "gate", true}, 1, 1030, 1100, "F32");
}

// The file is one hole but for its last bytes, which must end the last expert.
TEST(Layout, AStackMayHaveOver2To31Weights) {
  constexpr uint64_t kExperts = 65, kHidden = 4096, kInner = 4096;
  nlohmann::json header;
  uint64_t end = 0;
  const auto add = [&](const std::string& name, const char* dtype, const Shape& shape) {
    const uint64_t begin = std::exchange(end, end + Tensor(DTypeNamed(dtype), shape).bytes());
    header["layers.0.mlp." + name] = {{"dtype", dtype},
                                      {"shape", std::vector(shape.begin(), shape.end())},
                                      {"data_offsets", {begin, end}}};
  };
  add("gate.weight", "BF16", {kExperts, kHidden});
  add("experts.down_proj_scale_inv", "F32", {kExperts, kHidden / 128, kInner / 128});
  add("experts.gate_up_proj_scale_inv", "F32", {kExperts, 2 * kInner / 128, kHidden / 128});
  add("experts.down_proj", "F8_E4M3", {kExperts, kHidden, kInner});
  add("experts.gate_up_proj", "F8_E4M3", {kExperts, 2 * kInner, kHidden});
  const Folder folder;
  OneLayer("qwen3_moe", kExperts, kHidden, kInner).Save(folder);
  const std::string path = folder.Write("model.safetensors", SafetensorsBytes(header.dump(), ""));
  std::filesystem::resize_file(path, std::filesystem::file_size(path) + end - 1);
  std::ofstream(path, std::ios::app) << '!';

  const Checkpoint checkpoint = Value(Checkpoint::Open(folder.Path("")));
  const CheckpointLayer layer = Value(checkpoint.Layer(0));
  std::atomic<size_t> marked_end = 0;
  const auto watch = [&](size_t /*position*/, size_t offset, std::span<const std::byte> bytes) {
    if (bytes.back() == std::byte{'!'}) marked_end = offset + bytes.size();
    return absl::OkStatus();
  };
  ASSERT_EQ(checkpoint.Read({&layer, 1}, {watch}, 2), absl::OkStatus());
  const Tensor gate_up = layer.offsets.experts.gate_up.values;
  EXPECT_GT(gate_up.bytes(), INT32_MAX);
  EXPECT_EQ(marked_end, reinterpret_cast<size_t>(gate_up.data) + gate_up.bytes());
}

TEST(Layout, SeparateExpertsAreStackedByNumberWithGateFirst) {
  const Draft draft = Draft::OfCase("qwen3-moe");
  DraftTensor gate_up = {"BF16", {16, 96, 64}};
  DraftTensor down = {"BF16", {16, 64, 48}};
  for (int expert = 0; expert < 16; ++expert) {
    const std::string name = absl::StrCat("model.layers.1.mlp.experts.", expert, ".");
    gate_up.data += draft.tensors.at(name + "gate_proj.weight").data;
    gate_up.data += draft.tensors.at(name + "up_proj.weight").data;
    down.data += draft.tensors.at(name + "down_proj.weight").data;
  }
  const LoadedLayer loaded(Value(Checkpoint::Open(CaseModel("qwen3-moe"))), 1);
  const LayerWeights weights = loaded.weights();
  EXPECT_TRUE(Holds(weights.experts.gate_up.values, gate_up));
  EXPECT_TRUE(Holds(weights.experts.down.values, down));
  EXPECT_TRUE(Holds(weights.gate, draft.tensors.at("model.layers.1.mlp.gate.weight")));
  EXPECT_EQ(loaded.layer.bytes, gate_up.data.size() + down.data.size() + weights.gate.bytes());
}

// Powers of two from 2^-20 to 2^15, of which the least are subnormal in F16.
DraftTensor Powers(const std::string& dtype, const std::vector<uint64_t>& shape, int& counter,
                   std::vector<float>& values) {
  DraftTensor tensor = {dtype, shape};
  for (uint64_t i = 0; i < shape[0] * shape[1]; ++i) {
    const int power = counter++ * 7 % 36 - 20;
    values.push_back(std::ldexp(1.0F, power));
    const std::map<std::string, std::pair<uint32_t, size_t>> encodings = {
        {"F32", {(power + 127) << 23, 4}},
        {"BF16", {(power + 127) << 7, 2}},
        {"F16", {power < -14 ? 1 << (power + 24) : (power + 15) << 10, 2}},
        {"F8_E8M0", {power + 127, 1}}};
    const auto& [bits, size] = encodings.at(dtype);
    tensor.data.append(reinterpret_cast<const char*>(&bits), size);
  }
  return tensor;
}

TEST(Layout, GateAndUpEachStartTheirOwnFp8Block) {
  for (const std::string dtype : {"F32", "BF16", "F16", "F8_E8M0"}) {
    Draft draft = OneLayer("qwen3_moe", 2, 256, 320);
    draft.tensors["layers.0.mlp.gate.weight"] = Noise("BF16", {2, 256}, 0);
    std::vector<float> gate_up;
    std::vector<float> down;
    int counter = 0;
    for (const std::string expert : {"layers.0.mlp.experts.0.", "layers.0.mlp.experts.1."}) {
      for (const std::string name : {"gate_proj.weight", "up_proj.weight"}) {
        draft.tensors[expert + name] = Noise("F8_E4M3", {320, 256}, counter);
        draft.tensors[expert + name + "_scale_inv"] = Powers(dtype, {3, 2}, counter, gate_up);
      }
      draft.tensors[expert + "down_proj.weight"] = Noise("F8_E4M3", {256, 320}, counter);
      draft.tensors[expert + "down_proj.weight_scale_inv"] = Powers(dtype, {2, 3}, counter, down);
    }
    const LoadedLayer loaded(Value(draft.Open()), 0);
    EXPECT_EQ(loaded.layer.format, "fp8");
    EXPECT_TRUE(Holds(loaded.weights().experts.gate_up.scales, Floats({2, 6, 2}, gate_up)))
        << dtype;
    EXPECT_TRUE(Holds(loaded.weights().experts.down.scales, Floats({2, 2, 3}, down))) << dtype;
  }
}

Draft TransposedFp8(uint64_t inner) {
  Draft draft = OneLayer("qwen3_vl_moe_text", 2, 384, inner);
  const std::string name = "model.layers.0.mlp.experts.";
  draft.tensors = {{"model.layers.0.mlp.gate.weight", Noise("BF16", {2, 384}, 0)},
                   {name + "gate_up_proj", Noise("F8_E4M3", {2, 384, 2 * inner}, 1)},
                   {name + "gate_up_proj_scale_inv", Noise("F32", {2, 3, inner / 64}, 2)},
                   {name + "down_proj", Noise("F8_E4M3", {2, inner, 384}, 3)},
                   {name + "down_proj_scale_inv", Noise("F32", {2, (inner + 127) / 128, 3}, 4)}};
  return draft;
}

TEST(Layout, Fp8ScalesAreTransposedWithTheirWeights) {
  const Draft draft = TransposedFp8(256);
  const LoadedLayer loaded(Value(draft.Open()), 0);
  const std::string name = "model.layers.0.mlp.experts.gate_up_proj";
  const ExpertMatrices matrices = loaded.weights().experts.gate_up;
  EXPECT_TRUE(Holds(matrices.values, Transposed(draft.tensors.at(name))));
  EXPECT_TRUE(Holds(matrices.scales, Transposed(draft.tensors.at(name + "_scale_inv"))));
}

TEST(Layout, AnFp8BlockMayNotHoldBothGateAndUp) {
  EXPECT_TRUE(IsInvalid(TransposedFp8(320).Check(0), "320 rows each do not fill blocks of 128"));
}

TEST(Layout, DeepseekV4sPackedExpertsAreMxfp4BesideAnFp8SharedOne) {
  Draft draft = OneLayer("deepseek_v4", 1, 64, 32);
  draft.config["num_hash_layers"] = 0;
  draft.tensors = {{"layers.0.ffn.gate.weight", Noise("BF16", {1, 64}, 0)},
                   {"layers.0.ffn.gate.bias", Floats({1}, {0.25})}};
  uint64_t seed = 0;
  for (const std::string name : {"w1", "w2", "w3"}) {
    const uint64_t out = name == "w2" ? 64 : 32;
    const uint64_t in = 96 - out;
    const std::string routed = "layers.0.ffn.experts.0." + name;
    draft.tensors[routed + ".weight"] = Noise("I8", {out, in / 2}, ++seed);
    draft.tensors[routed + ".scale"] = Noise("F8_E8M0", {out, in / 32}, ++seed);
    const std::string shared = "layers.0.ffn.shared_experts." + name;
    draft.tensors[shared + ".weight"] = Noise("F8_E4M3", {out, in}, ++seed);
    draft.tensors[shared + ".scale"] = {"F8_E8M0", {1, 1}, name == "w3" ? "\x7D" : "\x80"};
  }
  const auto both = [&](const std::string& suffix) {
    return draft.tensors.at("layers.0.ffn.experts.0.w1" + suffix).data +
           draft.tensors.at("layers.0.ffn.experts.0.w3" + suffix).data;
  };
  const LoadedLayer loaded(Value(draft.Open()), 0);
  const LayerWeights weights = loaded.weights();
  EXPECT_EQ(loaded.layer.format, "mxfp4");
  EXPECT_TRUE(Holds(weights.experts.gate_up.values, {"U8", {1, 64, 2, 16}, both(".weight")}));
  EXPECT_TRUE(Holds(weights.experts.gate_up.scales, {"U8", {1, 64, 2}, both(".scale")}));
  EXPECT_TRUE(Holds(weights.shared.gate_up.scales, Floats({1, 2, 1}, {2, 0.25})));
  EXPECT_TRUE(Holds(weights.score_bias, Floats({1}, {0.25})));
}

}  // namespace
}  // namespace moed::model_tests
