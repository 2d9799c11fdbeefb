#include "moed/models/weights/plan_layer.h"

#include <algorithm>
#include <numeric>
#include <span>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "moed/models/weights/find_layers.h"
#include "moed/models/weights/formats.h"
#include "moed/models/weights/forms.h"

namespace moed::internal {
namespace {

// `before`, each of the list's names, and `after`.
std::vector<std::string> Expand(const std::string& before, const char* list,
                                const char* after = "") {
  std::vector<std::string> names = absl::StrSplit(list, ' ');
  for (std::string& name : names) name = absl::StrCat(before, name, after);
  return names;
}

// If the checkpoint has none of the names, this returns the published one, for the error message.
std::string FirstPresent(const LayerBuilder& builder, const std::vector<std::string>& names) {
  const auto found = std::ranges::find_if(
      names, [&](const std::string& name) { return HasWeights(builder, name); });
  return found != names.end() ? *found : names.front();
}

void AddWhole(LayerBuilder& builder, const IndexedTensor& tensor, const Tensor& place) {
  const DType stored = StoredDtype(tensor.dtype);
  const int64_t columns = place.shape[place.shape.rank() - 1];
  builder.Add({{.file = tensor.file,
                .from = tensor.offset,
                .rows = place.shape.elements() / columns,
                .columns = columns,
                .dtype = stored},
               OffsetOf(place),
               place.bytes(),
               stored == place.dtype ? KeepRows : WidenToF32});
}

// Keeps the stored dtype.
Tensor PlanGate(LayerBuilder& builder, const std::string& name, int64_t rows, int64_t columns) {
  if (builder.Find(name) == nullptr && HasWeights(builder, name)) {
    builder.Reject(name, "is a quantized gate, but moed reads gates only in BF16, F16 or F32");
  }
  const IndexedTensor* tensor = builder.Take(name, {rows, columns}, FloatDtypes());
  if (tensor == nullptr) return {};
  const Tensor gate = builder.Allocate(StoredDtype(tensor->dtype), {rows, columns});
  AddWhole(builder, *tensor, gate);
  return gate;
}

// As F32. Ernie stores its bias as [1, E].
Tensor PlanVector(LayerBuilder& builder, const std::string& name, int64_t size) {
  const IndexedTensor* tensor = builder.Find(name);
  const bool is_row = tensor != nullptr && tensor->shape.size() == 2;
  tensor = builder.Take(name, is_row ? std::vector<int64_t>{1, size} : std::vector<int64_t>{size},
                        FloatDtypes());
  if (tensor == nullptr) return {};
  const Tensor vector = builder.Allocate(DType::kF32, {size});
  AddWhole(builder, *tensor, vector);
  return vector;
}

// A shared gate of zeros multiplies by sigmoid(0), which is exactly a half.
Tensor PlanHalvingGate(LayerBuilder& builder, int64_t hidden_size) {
  const Tensor gate = builder.Allocate(DType::kF32, {1, hidden_size});
  builder.Add({{.columns = hidden_size, .dtype = gate.dtype}, OffsetOf(gate), gate.bytes()});
  return gate;
}

struct NamedForm {
  std::string owner;
  Form form;
};

// Picks the form for which the checkpoint has the most tensors, so that an error names the tensor
// that is missing.
NamedForm PickForm(const LayerBuilder& builder, const std::vector<std::string>& owners,
                   std::span<const Form> forms, bool gated, int experts) {
  NamedForm best;
  int most = -1;
  for (const std::string& owner : owners) {
    for (Form form : forms) {
      if (gated ? form.gate == nullptr && !form.fused : form.fused) continue;
      if (!gated) form.gate = nullptr;
      int present = 0;
      for (const char* part : {form.gate, form.up, form.down}) {
        if (part == nullptr) continue;
        present += HasWeights(builder, NameFor(owner, part, 0)) ||
                   HasWeights(builder, NameFor(owner, part, experts - 1));
      }
      if (present > most) best = {owner, form};
      most = std::max(most, present);
    }
  }
  return best;
}

struct Sources {
  MatrixSource gate_up;
  MatrixSource down;
};

Sources SourcesOf(const NamedForm& named, int experts, int64_t hidden, int64_t inner, bool bias) {
  const Form& form = named.form;
  Sources sources = {{.owner = named.owner,
                      .parts = {form.up},
                      .experts = experts,
                      .out = form.fused ? 2 * inner : inner,
                      .in = hidden,
                      .halves = form.fused,
                      .bias = bias},
                     {.owner = named.owner,
                      .parts = {form.down},
                      .experts = experts,
                      .out = hidden,
                      .in = inner,
                      .bias = bias}};
  if (form.gate != nullptr) sources.gate_up.parts = {form.gate, form.up};
  return sources;
}

ExpertWeights PlanBoth(LayerBuilder& builder, const Sources& sources,
                       LoadFormat quantize = LoadFormat::kAsStored) {
  const ExpertWeights weights = {PlanMatrices(builder, sources.gate_up, quantize),
                                 PlanMatrices(builder, sources.down, quantize)};
  if (FormatName(weights.gate_up) != FormatName(weights.down)) {
    builder.Reject(
        NameFor(sources.down.owner, sources.down.parts.front(), 0),
        absl::StrCat("is ", FormatName(weights.down), ", but the expert's other weights are ",
                     FormatName(weights.gate_up)));
  }
  return weights;
}

bool IsTransposed(const LayerBuilder& builder, Axes axes, const Sources& sources) {
  if (axes != Axes::kEither) return axes == Axes::kInOut;
  const MatrixSource& oblong = sources.down.out != sources.down.in ? sources.down : sources.gate_up;
  const IndexedTensor* tensor = builder.Find(oblong.owner + oblong.parts.front());
  return tensor != nullptr && tensor->shape.size() == 3 &&
         tensor->shape[1] == static_cast<uint64_t>(oblong.in);
}

// transformers gives LongCat's zero experts a gate_up, saves it, and never reads it.
void LeaveZeroExperts(LayerBuilder& builder, int zero_experts, MatrixSource& gate_up) {
  const int all = gate_up.experts + zero_experts;
  if (gate_up.stacked > 0) {
    const IndexedTensor* stack = builder.Find(gate_up.owner + gate_up.parts.front());
    if (stack != nullptr && !stack->shape.empty() &&
        stack->shape[0] == static_cast<uint64_t>(all)) {
      gate_up.stacked = all;
    }
    return;
  }
  for (int expert = gate_up.experts; expert < all; ++expert) {
    for (const std::string& part : gate_up.parts)
      builder.Leave(NameFor(gate_up.owner, part, expert));
  }
}

size_t BytesOfEachExpert(const ExpertWeights& weights) {
  size_t bytes = 0;
  ExpertWeights::Visit(weights, [&](auto, Tensor stack, Role) {
    stack.shape[0] = 1;
    if (stack) bytes += stack.bytes();
  });
  return bytes;
}

void PlanRouted(LayerBuilder& builder, const Block& block, const std::string& owner,
                const std::optional<LayerPart>& part, LoadFormat quantize, CheckpointLayer& layer) {
  ExpertOptions& options = layer.options.experts;
  const int experts = layer.num_experts;
  const NamedForm named = PickForm(builder, {owner}, kRoutedForms, options.gated(), experts);
  Sources sources = SourcesOf(named, experts, layer.hidden_size, layer.inner_size, block.biases);
  options.interleaved = options.interleaved && named.form.fused;
  sources.gate_up.halves = named.form.fused && !options.interleaved;
  if (std::string_view(named.form.up).find('#') == std::string_view::npos) {
    sources.gate_up.stacked = sources.down.stacked = experts;
    sources.gate_up.transposed = sources.down.transposed =
        IsTransposed(builder, block.axes, sources);
    if (block.axes == Axes::kInnerByHidden) {
      sources.gate_up.flat = sources.down.flat = sources.down.transposed = true;
    }
  }
  LeaveZeroExperts(builder, layer.options.router.zero_experts, sources.gate_up);
  if (part) sources.gate_up.held = sources.down.held = &part->experts;
  const ExpertWeights weights = PlanBoth(builder, sources, quantize);
  layer.format = FormatName(weights.gate_up);
  layer.expert_bytes = BytesOfEachExpert(weights);
  if (weights.gate_up.values.shape[0] > 0) layer.offsets.experts = weights;
}

void PlanShared(LayerBuilder& builder, const Block& block, const BlockRules& rules,
                const std::string& layer, const std::string& owner, CheckpointLayer& planned) {
  std::vector<std::string> owners = Expand(owner, block.shared_names, ".");
  if (block.shared_beside != nullptr) {
    owners.insert(owners.begin(), absl::StrCat(layer, block.shared_beside, "."));
  }
  const NamedForm named = PickForm(builder, owners, kSharedForms, rules.options.shared.gated(), 1);
  if (!planned.part.adds_shared) return builder.Leave(named.owner);
  LayerWeights& weights = planned.offsets;
  weights.shared = PlanBoth(builder, SourcesOf(named, 1, rules.hidden_size, rules.shared_inner_size,
                                               rules.shared_biases));
  if (block.shared_gate != nullptr) {
    weights.shared_gate =
        PlanGate(builder, absl::StrCat(owner, block.shared_gate, ".weight"), 1, rules.hidden_size);
  }
  if (rules.halve_shared) weights.shared_gate = PlanHalvingGate(builder, rules.hidden_size);
}

void PlanRouter(LayerBuilder& builder, const Block& block, const BlockRules& rules,
                const std::string& owner, LayerWeights& weights) {
  const std::vector<std::string> score_biases = Expand(owner, block.score_bias);
  if (!rules.foreign_gate.empty()) {
    for (const std::string& gate : Expand(owner, block.gate, ".")) builder.Leave(gate);
    for (const std::string& bias : score_biases) builder.Leave(bias);
    return;
  }
  const int logits = rules.routing.num_experts + rules.routing.router.zero_experts;
  const std::string gate = FirstPresent(builder, Expand(owner, block.gate, ".weight"));
  weights.gate = PlanGate(builder, gate, logits, rules.hidden_size);
  if (block.biases) {
    const std::string bias = FirstPresent(builder, Expand(owner, block.gate, ".bias"));
    weights.gate_bias = PlanVector(builder, bias, logits);
  }
  if (std::ranges::count(rules.routing.inputs, "bias") > 0) {
    weights.score_bias = PlanVector(builder, FirstPresent(builder, score_biases), logits);
  }
}

}  // namespace

CheckpointLayer PlanLayer(LayerBuilder& builder, const Block& block, const BlockRules& rules,
                          const std::optional<LayerPart>& part, LoadFormat quantize,
                          const std::string& layer, const std::string& name) {
  CheckpointLayer planned = {.options = rules.options,
                             .hidden_size = rules.hidden_size,
                             .inner_size = rules.inner_size,
                             .shared_inner_size = rules.shared_inner_size,
                             .num_experts = rules.routing.num_experts,
                             .part = part.value_or(LayerPart()),
                             .prefix = layer + name};
  const std::string owner = layer + BlockOwner(name);
  PlanRouter(builder, block, rules, owner, planned.offsets);
  PlanRouted(builder, block, owner, part, quantize, planned);
  if (rules.shared_inner_size > 0) PlanShared(builder, block, rules, layer, owner, planned);
  if (block.shared_gate != nullptr && !planned.offsets.shared.down.values) {
    builder.Leave(absl::StrCat(owner, block.shared_gate, "."));  // it has nothing to multiply
  }
  for (const std::string& start : Expand(layer, block.names, ".")) builder.RejectUnread(start);
  if (block.shared_beside != nullptr) {
    builder.RejectUnread(absl::StrCat(layer, block.shared_beside, "."));
  }
  // Until the tensors have been found, the config's number of experts could be anything.
  if (!builder.status().ok()) return planned;
  if (!part) {
    planned.part.experts.resize(planned.num_experts);
    std::iota(planned.part.experts.begin(), planned.part.experts.end(), 0);
  } else if (!planned.IsWhole()) {
    planned.offsets.expert_map =
        builder.Allocate(DType::kI32, {planned.num_experts + planned.options.router.zero_experts});
  }
  planned.bytes = builder.bytes();
  return planned;
}

}  // namespace moed::internal
