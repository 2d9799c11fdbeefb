#include "moed/tests/models/draft.h"

#include <cstring>
#include <random>

#include "moed/models/read_file.h"
#include "moed/models/safetensors.h"

namespace moed::model_tests {

DraftTensor Noise(const std::string& dtype, const std::vector<uint64_t>& shape, uint64_t seed) {
  size_t bytes = SizeOf(StoredDtype(dtype));
  for (const uint64_t size : shape) bytes *= size;
  std::mt19937_64 random(seed);
  std::vector<uint64_t> words(bytes / sizeof(uint64_t) + 1);
  for (uint64_t& word : words) word = random();
  return {dtype, shape, {reinterpret_cast<const char*>(words.data()), bytes}};
}

DraftTensor Floats(const std::vector<uint64_t>& shape, const std::vector<float>& values) {
  return {"F32", shape, {reinterpret_cast<const char*>(values.data()), values.size() * 4}};
}

DraftTensors ReadTensors(const std::string& path) {
  const SafetensorsFile file = Value(SafetensorsFile::Open(path));
  DraftTensors tensors;
  for (const auto& [name, stored] : file.tensors()) {
    tensors[name] = {stored.dtype, stored.shape, std::string(file.DataOf(stored))};
  }
  return tensors;
}

std::string FileBytes(const DraftTensors& tensors) {
  nlohmann::json header = nlohmann::json::object();
  std::string data;
  for (const auto& [name, tensor] : tensors) {
    header[name] = {{"dtype", tensor.dtype},
                    {"shape", tensor.shape},
                    {"data_offsets", {data.size(), data.size() + tensor.data.size()}}};
    data += tensor.data;
  }
  return SafetensorsBytes(header.dump(), data);
}

std::string CaseModel(const std::string& name) {
  const std::string model = SourcePath("tests/cases/layers/" + name + "/model");
  return std::filesystem::exists(model) ? model
                                        : SourcePath("tests/cases/quantized/" + name + "/model");
}

Draft Draft::OfCase(const std::string& name) {
  Draft draft;
  draft.config = nlohmann::json::parse(Value(ReadFile(CaseModel(name) + "/config.json")));
  for (const auto& entry : std::filesystem::directory_iterator(CaseModel(name))) {
    if (entry.path().extension() == ".safetensors") draft.tensors.merge(ReadTensors(entry.path()));
  }
  return draft;
}

void Draft::Save(const Folder& folder, int shards) const {
  folder.Write("config.json", config.dump());
  if (shards == 0) {
    folder.Write("model.safetensors", FileBytes(tensors));
    return;
  }
  std::map<std::string, DraftTensors> files;
  nlohmann::json index;
  int count = 0;
  for (const auto& [name, tensor] : tensors) {
    const std::string file = std::to_string(count++ % shards);
    files[file][name] = tensor;
    index["weight_map"][name] = file;
  }
  for (const auto& [file, held] : files) folder.Write(file, FileBytes(held));
  folder.Write("model.safetensors.index.json", index.dump());
}

absl::StatusOr<Checkpoint> Draft::Open() const {
  const Folder folder;
  Save(folder);
  return Checkpoint::Open(folder.Path(""));
}

absl::Status Draft::Check(int layer) const {
  const absl::StatusOr<Checkpoint> checkpoint = Open();
  return checkpoint.ok() ? checkpoint->Layer(layer).status() : checkpoint.status();
}

LoadedLayer::LoadedLayer(const Checkpoint& checkpoint, int index, int threads,
                         const std::optional<LayerPart>& part)
    : layer(Value(checkpoint.Layer(index, part))), block(layer.bytes, '\xFF') {
  const auto write = [&](size_t /*position*/, size_t offset, std::span<const std::byte> bytes) {
    if (offset + bytes.size() > block.size()) return absl::OutOfRangeError("beyond the block");
    std::memcpy(block.data() + offset, bytes.data(), bytes.size());
    return absl::OkStatus();
  };
  uint64_t left = 0;
  const auto progress = [&](uint64_t done, uint64_t total) {
    left = total - done;
    return absl::OkStatus();
  };
  EXPECT_EQ(checkpoint.Read({&layer, 1}, {write, progress}, threads), absl::OkStatus());
  EXPECT_EQ(left, 0);
}

std::string BytesOf(const Tensor& tensor) {
  return {tensor.as<char>(), static_cast<size_t>(tensor.bytes())};
}

}  // namespace moed::model_tests
