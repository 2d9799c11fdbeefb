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
using internal::QuantizationConfig;
using internal::Settings;
using internal::Within;

constexpr std::pair<std::string_view, LoadFormat> kLoadFormats[] = {{"fp8", LoadFormat::kFp8},
                                                                    {"int4", LoadFormat::kInt4}};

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
  absl::Status ReadSideConfig();
  absl::Status CheckHasExperts(int layer) const;
  absl::StatusOr<CheckpointLayer> PlanLayer(int layer, const std::optional<LayerPart>& part,
                                            LayerBuilder& builder) const;
  LayerBuilder NewBuilder() const {
    return {index, folder, quantization.value_or(QuantizationConfig())};
  }
  std::string config_path() const { return folder + "/config.json"; }

  std::string folder;
  std::string config;
  Settings settings;  // of the language model
  std::string model_type;
  const internal::Model* row = nullptr;
  std::optional<int> num_layers;
  std::optional<QuantizationConfig> quantization;
  LoadFormat quantize = LoadFormat::kAsStored;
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
  for (Settings holder : {settings, whole}) {
    if (holder.Enter("quantization_config") || holder.Enter("compression_config")) {
      MOED_ASSIGN_OR_RETURN(quantization, ReadQuantization(holder));
    }
    MOED_RETURN_IF_ERROR(holder.status());
  }
  return absl::OkStatus();
}

// AutoGPTQ and AutoAWQ once kept their settings in files of their own.
absl::Status Checkpoint::Contents::ReadSideConfig() {
  const auto is_packed = [](const auto& named) { return named.first.ends_with("qweight"); };
  if (quantization || std::ranges::none_of(index.tensors(), is_packed)) return absl::OkStatus();
  for (const char* name : {"/quantize_config.json", "/quant_config.json"}) {
    const absl::StatusOr<std::string> text = ReadFile(folder + name, internal::kMaxConfigMib);
    if (absl::IsNotFound(text.status())) continue;
    MOED_RETURN_IF_ERROR(text.status());
    MOED_ASSIGN_OR_RETURN(const Settings side, Within(folder + name, Settings::Parse(*text)));
    const char* method = side.IsSet("w_bit") ? "awq" : "gptq";
    MOED_ASSIGN_OR_RETURN(quantization, Within(folder + name, ReadQuantization(side, method)));
    break;
  }
  return absl::OkStatus();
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
      internal::PlanLayer(builder, row->block, rules, part, quantize,
                          absl::StrCat(layers.stem, layer, "."), layers.blocks.at(layer));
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

std::optional<LoadFormat> LoadFormatNamed(std::string_view name) {
  for (const auto& [known, format] : kLoadFormats) {
    if (name == known) return format;
  }
  return std::nullopt;
}

absl::StatusOr<Checkpoint> Checkpoint::Open(const std::string& model, LoadFormat quantize) {
  const auto contents = std::make_shared<Contents>();
  contents->quantize = quantize;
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
  MOED_RETURN_IF_ERROR(contents->ReadSideConfig());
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
  LayerBuilder builder = contents_->NewBuilder();
  return contents_->PlanLayer(index, part, builder);
}

absl::StatusOr<std::string> Checkpoint::Fingerprint() const {
  MOED_ASSIGN_OR_RETURN(std::string fingerprint,
                        FingerprintOf(contents_->config, contents_->index));
  for (const auto& [name, format] : kLoadFormats) {
    if (format == contents_->quantize) fingerprint.append("-").append(name);
  }
  return fingerprint;
}

absl::Status Checkpoint::Read(std::span<const CheckpointLayer> layers, const LayerSink& sink,
                              int threads) const {
  std::vector<std::vector<internal::MatrixCopy>> copies;
  for (const CheckpointLayer& layer : layers) {
    LayerBuilder builder = contents_->NewBuilder();
    MOED_ASSIGN_OR_RETURN(const CheckpointLayer own,
                          contents_->PlanLayer(layer.index, layer.part, builder));
    if (own.bytes != layer.bytes) {
      return Invalid(folder(), ": layer ", layer.index, " was described by another checkpoint");
    }
    if (const Tensor& place = own.offsets.expert_map) {
      const std::vector<int32_t> map = ExpertMapOf(own);
      MOED_RETURN_IF_ERROR(
          sink.write(copies.size(), internal::OffsetOf(place), std::as_bytes(std::span(map))));
    }
    copies.push_back(std::move(builder).SortedCopies());
  }
  MOED_RETURN_IF_ERROR(RunCopies(copies, sink, threads));
  for (const File& file : contents_->index.files()) MOED_RETURN_IF_ERROR(file.CheckUnchanged());
  return absl::OkStatus();
}

absl::StatusOr<std::vector<float>> Checkpoint::ReadScoreBias(int layer) const {
  LayerBuilder builder = contents_->NewBuilder();
  MOED_ASSIGN_OR_RETURN(const CheckpointLayer planned, contents_->PlanLayer(layer, {}, builder));
  const Tensor& place = planned.offsets.score_bias;
  if (!place) return Invalid(folder(), ": moed reads no router's bias for layer ", layer);
  const size_t start = internal::OffsetOf(place);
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
