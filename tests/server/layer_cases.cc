#include "moed/tests/server/layer_cases.h"

#include <filesystem>
#include <fstream>

#include "absl/strings/str_cat.h"
#include "absl/strings/substitute.h"
#include "moed/models/safetensors.h"
#include "moed/tests/reference/random.h"
#include "moed/tests/support/process.h"

namespace moed::test {
namespace {

constexpr const char* kMixtralConfig = R"({
    "model_type": "mixtral", "num_hidden_layers": $0, "hidden_size": $1, "hidden_act": "silu",
    "intermediate_size": $2, "num_local_experts": $3, "num_experts_per_tok": 2})";
constexpr const char* kErnieConfig = R"({
    "model_type": "ernie4_5_moe", "num_hidden_layers": $0, "hidden_size": $1, "hidden_act": "silu",
    "moe_intermediate_size": $2, "moe_num_experts": $3, "moe_k": 2, "moe_num_shared_experts": 0,
    "moe_layer_start_index": 0, "moe_norm_min": 1e-7})";

reference::HostTensor TokensIn(const std::string& path, DType dtype) {
  const SafetensorsFile file = SafetensorsFile::Open(path).value();
  const StoredTensor& x = file.tensors().at("x");
  const std::vector<int64_t> shape(x.shape.begin(), x.shape.end());
  reference::HostTensor tensor(dtype, Shape(shape));
  tensor.bytes() = file.DataOf(x);
  return tensor;
}

}  // namespace

std::string LayerCase::Path(const std::string& file) const {
  return absl::StrCat(SourcePath("tests/cases/layers/"), name, "/", file);
}

reference::HostTensor LayerCase::x() const {
  return TokensIn(Path("in.safetensors"), DType::kBF16);
}

reference::HostTensor LayerCase::want() const {
  return TokensIn(Path("want.safetensors"), DType::kF32);
}

OpCase LayerCase::Call(const std::string& more_text) const {
  return {"Forward", "layer: 1 " + more_text, {{"x", x()}}};
}

std::string MadeModel::WriteTo(const std::string& folder) const {
  std::filesystem::create_directories(folder);
  std::ofstream(folder + "/config.json") << absl::Substitute(
      foreign_gate ? kErnieConfig : kMixtralConfig, layers, hidden, inner, kExperts);
  const auto named = [&](const char* mixtrals, const char* ernies) {
    return foreign_gate ? ernies : mixtrals;
  };
  std::string header;
  int64_t bytes = 0;
  const auto add = [&](const std::string& name, int64_t rows, int64_t columns) {
    absl::SubstituteAndAppend(
        &header, R"($0"$1.weight": {"dtype": "BF16", "shape": [$2, $3], "data_offsets": [$4, $5]})",
        header.empty() ? "{" : ",", name, rows, columns, bytes, bytes + 2 * rows * columns);
    bytes += 2 * rows * columns;
  };
  for (int layer = 0; layer < layers; ++layer) {
    const std::string block =
        absl::StrCat("model.layers.", layer, named(".block_sparse_moe.", ".mlp."));
    add(block + "gate", kExperts, hidden);
    for (int expert = 0; expert < kExperts; ++expert) {
      add(absl::StrCat(block, "experts.", expert, named(".w1", ".gate_proj")), inner, hidden);
      add(absl::StrCat(block, "experts.", expert, named(".w2", ".down_proj")), hidden, inner);
      add(absl::StrCat(block, "experts.", expert, named(".w3", ".up_proj")), inner, hidden);
    }
  }
  header += "}";
  const uint64_t header_bytes = header.size();
  const std::string path = folder + "/model.safetensors";
  std::ofstream file(path, std::ios::binary);
  file.write(reinterpret_cast<const char*>(&header_bytes), sizeof(header_bytes)) << header;
  if (!hollow) file << reference::Random(1).Normal(DType::kBF16, {bytes / 2}, 0.2).bytes();
  file.close();
  std::filesystem::resize_file(path, sizeof(header_bytes) + header_bytes + bytes);
  return folder;
}

OpCase MadeModel::Call(int layer, int tokens, uint64_t seed) const {
  return {"Forward",
          absl::StrCat("layer: ", layer),
          {{"x", reference::Random(seed).Normal(DType::kBF16, {tokens, hidden})}}};
}

}  // namespace moed::test
