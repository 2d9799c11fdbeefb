// Checkpoints that tests make or spoil.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "moed/models/checkpoint.h"
#include "moed/tests/models/support.h"
#include "nlohmann/json.hpp"

namespace moed::model_tests {

struct DraftTensor {
  std::string dtype;
  std::vector<uint64_t> shape;
  std::string data;
};
using DraftTensors = std::map<std::string, DraftTensor>;

// With seeded bytes, which are no sensible numbers.
DraftTensor Noise(const std::string& dtype, const std::vector<uint64_t>& shape, uint64_t seed);
DraftTensor Floats(const std::vector<uint64_t>& shape, const std::vector<float>& values);

DraftTensors ReadTensors(const std::string& path);
std::string FileBytes(const DraftTensors& tensors);

// The folder of a model in tests/cases/layers or tests/cases/quantized.
std::string CaseModel(const std::string& name);

struct Draft {
  static Draft OfCase(const std::string& name);

  // Writes config.json and model.safetensors, or shards named "0", "1", ... with their index.
  void Save(const Folder& folder, int shards = 0) const;
  // Saves to a folder that lasts only for the call; the checkpoint keeps its files open.
  absl::StatusOr<Checkpoint> Open() const;
  // The first error of opening it and finding that layer.
  absl::Status Check(int layer = 1) const;

  nlohmann::json config;
  DraftTensors tensors;
};

struct LoadedLayer {
  LoadedLayer(const Checkpoint& checkpoint, int index, int threads = 2,
              const std::optional<LayerPart>& part = {});
  LayerWeights weights() const { return layer.WeightsAt(block.data()); }

  CheckpointLayer layer;
  std::string block;
};

std::string BytesOf(const Tensor& tensor);

}  // namespace moed::model_tests
