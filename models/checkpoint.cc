#include "moed/models/checkpoint.h"

#include <algorithm>
#include <filesystem>
#include <numeric>
#include <optional>
#include <utility>

#include "absl/strings/str_join.h"
#include "moed/kernels/core/status_macros.h"
#include "moed/models/config/model_config.h"
#include "moed/models/errors.h"
#include "moed/models/hub.h"
#include "moed/models/read_file.h"
#include "moed/models/weights/find_layers.h"
#include "moed/models/weights/fingerprint.h"
#include "moed/models/weights/plan_layer.h"

namespace moed {
namespace {

using internal::Invalid;
using internal::LayerBuilder;
using internal::Settings;
using internal::Within;

// Which modules are quantized is read from the tensors. The config supplies only what the tensors
// cannot show.
absl::Status CheckQuantization(Settings settings) {
  if (!settings.Enter("quantization_config")) return settings.status();
  const std::string method = settings.Text({"quant_method"});
  const std::vector<std::string> whole_blocks = {"128", "128"};
  if (method == "fp8") {
    if (settings.List("weight_block_size").value_or(whole_blocks) != whole_blocks) {
      settings.Reject("weight_block_size: is not [128, 128], the only FP8 blocks that moed reads");
    }
  } else if (!method.empty() && method != "mxfp4") {
    settings.Reject("quant_method: is " + method +
                    ", but moed reads only unquantized, fp8 and mxfp4 checkpoints");
  }
  return settings.status();
}

absl::Status CheckPart(const LayerPart& part, int layer, int num_experts) {
  int last = -1;
  for (const int expert : part.experts) {
    if (expert <= last || expert >= num_experts) {
      return Invalid("experts: has ", expert, ", expected ascending numbers below the ",
                     num_experts, " experts of layer ", layer);
    }
    last = expert;
  }
  return absl::OkStatus();
}

// As LayerWeights::expert_map.
std::vector<int32_t> ExpertMapOf(const CheckpointLayer& layer) {
  std::vector<int32_t> map(layer.offsets.expert_map.shape[0], -1);
  int32_t place = 0;
  for (const int expert : layer.part.experts) map[expert] = place++;
  if (layer.part.adds_shared) std::iota(map.begin() + layer.num_experts, map.end(), place);
  return map;
}

}  // namespace

struct Checkpoint::Contents {
  absl::Status ReadConfig();
  absl::Status CheckHasExperts(int layer) const;
  absl::StatusOr<CheckpointLayer> PlanLayer(int layer, const std::optional<LayerPart>& part,
                                            LayerBuilder& builder) const;
  std::string config_path() const { return folder + "/config.json"; }

  std::string folder;
  std::string config;
  Settings settings;  // of the language model
  std::string model_type;
  const internal::Model* row = nullptr;
  std::optional<int> num_layers;
  internal::TensorIndex index;
  internal::FoundLayers layers;
  std::vector<int> moe_layers;
};

absl::Status Checkpoint::Contents::ReadConfig() {
  MOED_ASSIGN_OR_RETURN(settings, Settings::Parse(config));
  const Settings whole = settings;
  model_type = EnterLanguageModel(settings);
  row = RequireModel(settings, model_type);
  if (row == nullptr) return settings.status();
  if (row->block.refusal != nullptr) {
    return Invalid("model_type: moed cannot run a layer of ", model_type, ": ", row->block.refusal);
  }
  num_layers = CountLayers(settings, *row);
  MOED_RETURN_IF_ERROR(CheckQuantization(whole));
  return CheckQuantization(settings);
}

absl::Status Checkpoint::Contents::CheckHasExperts(int layer) const {
  if (layers.blocks.contains(layer)) return absl::OkStatus();
  const char* why = layers.dense.contains(layer) ? "is dense" : "is out of range";
  const bool consecutive = moe_layers.back() - moe_layers.front() == std::ssize(moe_layers) - 1;
  return Invalid(folder, ": layer ", layer, " ", why, "; the layers with experts are ",
                 consecutive && moe_layers.size() > 2
                     ? absl::StrCat(moe_layers.front(), " to ", moe_layers.back())
                     : absl::StrJoin(moe_layers, ", "));
}

absl::StatusOr<CheckpointLayer> Checkpoint::Contents::PlanLayer(
    int layer, const std::optional<LayerPart>& part, LayerBuilder& builder) const {
  MOED_RETURN_IF_ERROR(CheckHasExperts(layer));
  Settings own = settings;
  own.set_layer(layer);
  Settings routers = own;
  ModelOptions routing = ReadRouting(routers, *row);
  MOED_RETURN_IF_ERROR(Within(config_path(), routers.status()));
  const internal::BlockRules rules = ReadBlock(own, row->block, std::move(routing));
  MOED_RETURN_IF_ERROR(Within(config_path(), own.status()));
  if (part) MOED_RETURN_IF_ERROR(CheckPart(*part, layer, rules.routing.num_experts));

  CheckpointLayer planned =
      internal::PlanLayer(builder, row->block, rules, part, absl::StrCat(layers.stem, layer, "."),
                          layers.blocks.at(layer));
  MOED_RETURN_IF_ERROR(builder.status());
  planned.index = layer;
  if (!rules.foreign_gate.empty()) {
    planned.needs_choices = absl::StrCat("layer ", layer, " of ", model_type,
                                         " needs ids and weights: ", rules.foreign_gate);
  }
  return planned;
}

LayerWeights CheckpointLayer::WeightsAt(const void* block) const {
  LayerWeights weights = offsets;
  LayerWeights::Visit(weights, [&](std::string_view, Tensor& tensor, Role) {
    const uintptr_t offset = reinterpret_cast<uintptr_t>(tensor.data);
    if (tensor) tensor.data = reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(block) + offset);
  });
  return weights;
}

absl::StatusOr<Checkpoint> Checkpoint::Open(const std::string& model) {
  const auto contents = std::make_shared<Contents>();
  MOED_ASSIGN_OR_RETURN(contents->folder, internal::FindModelPath(model));
  std::string& folder = contents->folder;
  while (folder.size() > 1 && folder.ends_with('/')) folder.pop_back();
  if (std::error_code unreadable; std::filesystem::is_regular_file(folder, unreadable)) {
    return Invalid(folder, ": is a file, expected the folder with config.json and the weights");
  }
  MOED_ASSIGN_OR_RETURN(contents->config,
                        ReadFile(contents->config_path(), internal::kMaxConfigMib));
  MOED_RETURN_IF_ERROR(Within(contents->config_path(), contents->ReadConfig()));
  MOED_RETURN_IF_ERROR(contents->index.Open(folder));
  MOED_ASSIGN_OR_RETURN(
      contents->layers,
      Within(folder, FindLayers(contents->index, contents->row->block, contents->num_layers)));
  for (const auto& [layer, name] : contents->layers.blocks) contents->moe_layers.push_back(layer);
  return Checkpoint(contents);
}

const std::string& Checkpoint::folder() const { return contents_->folder; }
const std::string& Checkpoint::model_type() const { return contents_->model_type; }
const std::vector<int>& Checkpoint::moe_layers() const { return contents_->moe_layers; }

absl::StatusOr<CheckpointLayer> Checkpoint::Layer(int index,
                                                  const std::optional<LayerPart>& part) const {
  LayerBuilder builder(contents_->index, folder());
  return contents_->PlanLayer(index, part, builder);
}

absl::StatusOr<std::string> Checkpoint::Fingerprint() const {
  return FingerprintOf(contents_->config, contents_->index);
}

absl::Status Checkpoint::Read(std::span<const CheckpointLayer> layers, const LayerSink& sink,
                              int threads) const {
  std::vector<std::vector<internal::MatrixCopy>> copies;
  for (const CheckpointLayer& layer : layers) {
    LayerBuilder builder(contents_->index, folder());
    MOED_ASSIGN_OR_RETURN(const CheckpointLayer own,
                          contents_->PlanLayer(layer.index, layer.part, builder));
    if (own.bytes != layer.bytes) {
      return Invalid(folder(), ": layer ", layer.index, " was described by another checkpoint");
    }
    if (const Tensor& place = own.offsets.expert_map) {
      const std::vector<int32_t> map = ExpertMapOf(own);
      MOED_RETURN_IF_ERROR(sink.write(copies.size(), reinterpret_cast<size_t>(place.data),
                                      std::as_bytes(std::span(map))));
    }
    copies.push_back(std::move(builder).SortedCopies());
  }
  MOED_RETURN_IF_ERROR(RunCopies(copies, sink, threads));
  for (const File& file : contents_->index.files()) MOED_RETURN_IF_ERROR(file.CheckUnchanged());
  return absl::OkStatus();
}

absl::StatusOr<std::vector<float>> Checkpoint::ReadScoreBias(int layer) const {
  LayerBuilder builder(contents_->index, folder());
  MOED_ASSIGN_OR_RETURN(const CheckpointLayer planned, contents_->PlanLayer(layer, {}, builder));
  const Tensor& place = planned.offsets.score_bias;
  if (!place) return Invalid(folder(), ": moed reads no router's bias for layer ", layer);
  const auto start = reinterpret_cast<size_t>(place.data);
  std::vector<internal::MatrixCopy> copies = std::move(builder).SortedCopies();
  std::erase_if(copies, [&](const internal::MatrixCopy& copy) { return copy.to != start; });
  std::vector<float> bias(place.shape.elements());
  const auto write = [&](size_t /*position*/, size_t offset, std::span<const std::byte> bytes) {
    std::ranges::copy(bytes,
                      std::as_writable_bytes(std::span(bias)).subspan(offset - start).begin());
    return absl::OkStatus();
  };
  MOED_RETURN_IF_ERROR(RunCopies(std::span(&copies, 1), {.write = write}, /*threads=*/1));
  return bias;
}

}  // namespace moed
