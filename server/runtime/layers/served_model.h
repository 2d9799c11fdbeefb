// The layers of a checkpoint that this server runs, and their weights on its device.
#pragma once

#include <atomic>
#include <cstdint>
#include <deque>
#include <functional>
#include <limits>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "moed/models/checkpoint.h"
#include "moed/server/runtime/layers/shard.h"
#include "moed/server/runtime/runtime.h"

namespace moed::server {

struct ModelChoice {
  std::string name;  // a folder or a cached hub name; empty for no model
  // The MoE layers between these two are served, both included.
  int first_layer = 0;
  int last_layer = std::numeric_limits<int>::max();
  Shard shard;
  LoadFormat quantize = LoadFormat::kAsStored;
};

// Such as "1-3, 7", for ascending numbers.
std::string AsRanges(const std::vector<int>& numbers);

// Safe from any thread, also while it loads.
class ServedModel {
 public:
  struct Layer {
    const CheckpointLayer& stored;
    int position = 0;  // among the served layers
    std::string load_counter;
    LayerWeights weights;                      // set once the model is loaded
    mutable std::atomic<uint64_t> tokens = 0;  // that it has answered
  };
  // Is told how many bytes are loaded and how many there are in all, by one thread at a time. If it
  // returns an error, the loading ends.
  using Progress = std::function<absl::Status(uint64_t done, uint64_t total)>;

  // Checks the checkpoint, and that its layers fit on the device, but loads no weights. Null when
  // `choice` names no model.
  static absl::StatusOr<std::unique_ptr<ServedModel>> Open(const ModelChoice& choice,
                                                           Device& device, const Limits& limits);

  // The sizes that Runtime::Create needs.
  const Residents& residents() const { return residents_; }
  // Reads the weights into the runtime's resident memory. Call it once.
  absl::Status Load(Runtime& runtime, const Progress& progress);

  // The layer, if a call can run on it now. An empty fingerprint or holding matches any.
  absl::StatusOr<const Layer*> Find(int index, const std::string& fingerprint,
                                    const std::string& holding) const;

  const Checkpoint& checkpoint() const { return checkpoint_; }
  const std::string& fingerprint() const { return fingerprint_; }
  const Shard& shard() const { return shard_; }
  const std::string& holding() const { return holding_; }
  const std::deque<Layer>& layers() const { return layers_; }
  std::string LayerRanges() const;
  // For people, such as "shard 1/4 of layers 0-23".
  std::string Describe() const;
  uint64_t loaded_bytes() const { return loaded() ? residents_.bytes : loaded_bytes_.load(); }
  bool loaded() const { return loaded_; }

 private:
  ServedModel(Checkpoint checkpoint, std::vector<CheckpointLayer> stored, Residents residents,
              std::string fingerprint, Shard shard);

  const Checkpoint checkpoint_;
  const std::vector<CheckpointLayer> stored_;
  const Residents residents_;
  const std::string fingerprint_;
  const Shard shard_;
  const std::string holding_;
  std::deque<Layer> layers_;
  std::atomic<uint64_t> loaded_bytes_ = 0;
  std::atomic<bool> loaded_ = false;
};

}  // namespace moed::server
