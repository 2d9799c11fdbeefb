// A checkpoint as downloaded, seen as MoE layers that Forward can run.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "moed/kernels/forward/forward.h"

namespace moed {

// What the routed experts become as they load. Only BF16, F16 and F32 ones can be quantized.
enum class LoadFormat : uint8_t { kAsStored, kFp8, kInt4 };

// Takes "fp8" or "int4".
std::optional<LoadFormat> LoadFormatNamed(std::string_view name);

// What one shard holds of a layer. Every shard has the gate.
struct LayerPart {
  bool operator==(const LayerPart&) const = default;

  std::vector<int> experts;  // the routed ones, ascending
  bool adds_shared = true;   // the shared expert and the zero experts
};

// One MoE block, whose tensors have been found and checked but not read. Loaded, it is one block of
// `bytes`, in which the experts are stacked, row-major and in their stored width.
struct CheckpointLayer {
  static constexpr size_t kAlignment = 256;  // of the block, and of each tensor in it

  // The tensors as views of a block that starts at `block`, on any device.
  LayerWeights WeightsAt(const void* block) const;
  bool IsWhole() const { return part.adds_shared && std::ssize(part.experts) == num_experts; }

  int index = 0;  // as the checkpoint numbers it
  LayerOptions options;
  size_t bytes = 0;

  int hidden_size = 0;
  int inner_size = 0;
  int shared_inner_size = 0;  // 0 without a shared expert
  int num_experts = 0;        // routed ones, held or not
  LayerPart part;             // what the block holds
  size_t expert_bytes = 0;    // of one routed expert
  std::string format;         // of the routed experts: bf16, f16, f32, fp8, mxfp4, nvfp4 or int4
  // Empty where the layer has a gate. Otherwise a sentence that names the model and says why a call
  // must give ids and weights.
  std::string needs_choices;
  // The block's name in the checkpoint, such as "model.layers.3.mlp".
  std::string prefix;

  LayerWeights offsets;  // each tensor's `data` holds its offset in the block
};

// Where Checkpoint::Read puts what it reads. `write` is called from several threads at once, and
// `progress` from one of them at a time.
struct LayerSink {
  // Takes the bytes for `offset` in the block of layers[position]. They last until it returns.
  // The gaps that align the tensors get none.
  std::function<absl::Status(size_t position, size_t offset, std::span<const std::byte> bytes)>
      write;
  // Optional. Hears of the bytes written so far and in all. An error ends the reading with it.
  std::function<absl::Status(uint64_t done, uint64_t total)> progress;
};

// Safe from any thread. An error names the file, tensor or setting at fault.
class Checkpoint {
 public:
  // `model` is a folder, or a hub name that the Hugging Face cache holds. Reads the config, the
  // index and the files' headers.
  static absl::StatusOr<Checkpoint> Open(const std::string& model,
                                         LoadFormat quantize = LoadFormat::kAsStored);

  const std::string& folder() const;
  const std::string& model_type() const;
  // The layers that have experts, ascending. Dense ones and those for multi-token prediction are
  // not among them.
  const std::vector<int>& moe_layers() const;
  // Without a part, the whole layer. The tensors of experts that a part leaves out are checked, but
  // Read does not read them.
  absl::StatusOr<CheckpointLayer> Layer(int index, const std::optional<LayerPart>& part = {}) const;

  // Covers the config, the tensors' names and shapes, and a sample of each tensor's bytes. With
  // `quantize`, a hyphen and the format's name follow.
  absl::StatusOr<std::string> Fingerprint() const;

  // Reads the layers' weights on `threads` threads, each of which holds a few MiB at a time. A file
  // that was cut or changed since Open is DATA_LOSS.
  absl::Status Read(std::span<const CheckpointLayer> layers, const LayerSink& sink,
                    int threads) const;
  // Reads only what Route takes as `bias` for this layer. It is an error if there is none.
  absl::StatusOr<std::vector<float>> ReadScoreBias(int layer) const;

 private:
  struct Contents;
  explicit Checkpoint(std::shared_ptr<const Contents> contents) : contents_(std::move(contents)) {}

  std::shared_ptr<const Contents> contents_;
};

}  // namespace moed
