#include "moed/server/runtime/layers/served_model.h"

#include <algorithm>
#include <mutex>
#include <utility>

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "moed/kernels/core/status_macros.h"
#include "moed/kernels/core/thread_pool.h"
#include "moed/kernels/experts/expert_nodes.h"
#include "moed/server/runtime/layers/fit.h"
#include "moed/server/runtime/memory/uploader.h"

namespace moed::server {
namespace {

// Readers mostly wait for the disk, so a small machine gets more of them than it has CPUs.
constexpr int kFewestReaders = 4;
constexpr int kMostReaders = 16;

absl::Status BlameModelFlag(const absl::Status& status) {
  return {status.code(), absl::StrCat("--model: ", status.message())};
}

std::string InQuotes(const std::string& text) {
  constexpr size_t kMostShown = 128;
  return absl::StrCat("\"", absl::CHexEscape(text.substr(0, kMostShown)), "\"");
}

std::string DescribeMoeLayers(const Checkpoint& checkpoint) {
  return absl::StrCat("the MoE layers of this ", checkpoint.model_type(), " checkpoint are ",
                      checkpoint.moe_layers().empty() ? "none" : AsRanges(checkpoint.moe_layers()));
}

absl::StatusOr<std::vector<CheckpointLayer>> ChooseLayers(const Checkpoint& checkpoint,
                                                          const ModelChoice& choice) {
  std::vector<CheckpointLayer> layers;
  for (const int index : checkpoint.moe_layers()) {
    if (index < choice.first_layer || index > choice.last_layer) continue;
    absl::StatusOr<CheckpointLayer> layer = checkpoint.Layer(index);
    if (!layer.ok()) return BlameModelFlag(layer.status());
    layers.push_back(*std::move(layer));
  }
  if (!layers.empty()) return layers;
  return absl::InvalidArgumentError(
      absl::StrCat(checkpoint.moe_layers().empty() ? "--model" : "--layers",
                   ": leaves nothing to serve, since ", DescribeMoeLayers(checkpoint)));
}

}  // namespace

std::string AsRanges(const std::vector<int>& numbers) {
  std::string text;
  for (size_t first = 0, last = 0; first < numbers.size(); first = ++last) {
    while (last + 1 < numbers.size() && numbers[last + 1] == numbers[last] + 1) ++last;
    absl::StrAppend(&text, first == 0 ? "" : ", ", numbers[first]);
    if (last > first) absl::StrAppend(&text, "-", numbers[last]);
  }
  return text;
}

absl::StatusOr<std::unique_ptr<ServedModel>> ServedModel::Open(const ModelChoice& choice,
                                                               Device& device,
                                                               const Limits& limits) {
  if (choice.name.empty()) return nullptr;
  absl::StatusOr<Checkpoint> checkpoint = Checkpoint::Open(choice.name, choice.quantize);
  if (!checkpoint.ok()) return BlameModelFlag(checkpoint.status());
  MOED_ASSIGN_OR_RETURN(std::vector<CheckpointLayer> layers, ChooseLayers(*checkpoint, choice));
  absl::StatusOr<std::string> fingerprint = checkpoint->Fingerprint();
  if (!fingerprint.ok()) return BlameModelFlag(fingerprint.status());
  MOED_RETURN_IF_ERROR(KeepShard(*checkpoint, *fingerprint, choice.shard, layers));
  MOED_ASSIGN_OR_RETURN(const Residents residents, FitOnDevice(layers, device, limits));
  return std::unique_ptr<ServedModel>(new ServedModel(
      *std::move(checkpoint), std::move(layers), residents, *std::move(fingerprint), choice.shard));
}

ServedModel::ServedModel(Checkpoint checkpoint, std::vector<CheckpointLayer> stored,
                         Residents residents, std::string fingerprint, Shard shard)
    : checkpoint_(std::move(checkpoint)),
      stored_(std::move(stored)),
      residents_(residents),
      fingerprint_(std::move(fingerprint)),
      shard_(std::move(shard)),
      holding_(HoldingOf(stored_)) {
  for (const CheckpointLayer& layer : stored_) {
    layers_.emplace_back(layer, static_cast<int>(layers_.size()),
                         absl::StrCat("layer/", layer.index));
  }
}

absl::Status ServedModel::Load(Runtime& runtime, const Progress& progress) {
  std::vector<std::byte*> blocks;
  std::byte* next = runtime.resident_memory();
  for (Layer& layer : layers_) {
    blocks.push_back(std::exchange(next, next + ResidentBytes(layer.stored)));
    layer.weights = layer.stored.WeightsAt(blocks.back());
    if (runtime.device().shares_host_memory) {
      MOED_RETURN_IF_ERROR(progress(0, residents_.bytes));
      internal::SpreadOverNodes(layer.weights.experts);
    }
    runtime.load_counters().AddLayer(layer.load_counter, layer.stored.num_experts,
                                     layer.stored.part.experts);
  }
  MOED_ASSIGN_OR_RETURN(const std::unique_ptr<Uploader> uploader, runtime.NewUploader());
  std::mutex reporting;
  const LayerSink sink{.write =
                           [&](size_t position, size_t offset, std::span<const std::byte> bytes) {
                             return uploader->Write(bytes, blocks[position] + offset);
                           },
                       .progress =
                           [&](uint64_t done, uint64_t total) {
                             const std::lock_guard lock(reporting);
                             loaded_bytes_ = std::max(loaded_bytes_.load(),
                                                      done);  // threads report out of order
                             return progress(loaded_bytes_, total);
                           }};
  const int readers = std::clamp(internal::UsableCpus(), kFewestReaders, kMostReaders);
  const absl::Status status = checkpoint_.Read(stored_, sink, readers);
  loaded_ = status.ok();
  return status.ok() ? status : BlameModelFlag(status);
}

absl::StatusOr<const ServedModel::Layer*> ServedModel::Find(int index,
                                                            const std::string& fingerprint,
                                                            const std::string& holding) const {
  if (!fingerprint.empty() && fingerprint != fingerprint_) {
    return absl::FailedPreconditionError(
        absl::StrCat("fingerprint: is ", InQuotes(fingerprint),
                     ", but this server has another checkpoint, with ", InQuotes(fingerprint_)));
  }
  if (!holding.empty() && holding != holding_) {
    return absl::FailedPreconditionError(absl::StrCat("holding: is ", InQuotes(holding),
                                                      ", but this server holds ", Describe(),
                                                      ", with ", InQuotes(holding_)));
  }
  if (!std::ranges::binary_search(checkpoint_.moe_layers(), index)) {
    return absl::InvalidArgumentError(
        absl::StrCat("layer: is ", index, ", but ", DescribeMoeLayers(checkpoint_)));
  }
  const auto found = std::ranges::find(stored_, index, &CheckpointLayer::index);
  if (found == stored_.end()) {
    return absl::FailedPreconditionError(absl::StrCat(
        "layer: is ", index, ", but this server's --layers gave it only ", LayerRanges()));
  }
  if (!loaded()) {
    return absl::UnavailableError(absl::StrCat("the weights are still loading (",
                                               100 * loaded_bytes() / residents_.bytes, "%)"));
  }
  return &layers_[found - stored_.begin()];
}

std::string ServedModel::LayerRanges() const {
  std::vector<int> indices;
  indices.reserve(stored_.size());
  for (const CheckpointLayer& layer : stored_) indices.push_back(layer.index);
  return AsRanges(indices);
}

std::string ServedModel::Describe() const {
  if (shard_.count == 1) return "layers " + LayerRanges();
  return absl::StrCat("shard ", shard_.index, "/", shard_.count, " of layers ", LayerRanges());
}

}  // namespace moed::server
