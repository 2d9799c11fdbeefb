#include "moed/models/weights/find_layers.h"

#include <algorithm>
#include <charconv>
#include <string_view>
#include <vector>

#include "absl/strings/str_split.h"
#include "moed/models/errors.h"
#include "moed/models/weights/forms.h"

namespace moed::internal {
namespace {

// A tensor's name is stem, layer, a dot, and rest.
struct LayerName {
  std::string_view stem;
  int layer = 0;
  std::string_view rest;
};

// DBRX calls its layers blocks, and so does Kimi K2.5 once transformers has saved it.
std::optional<LayerName> SplitName(std::string_view name) {
  constexpr std::string_view kLayers = ".layers.";
  constexpr std::string_view kBlocks = ".blocks.";
  static_assert(kLayers.size() == kBlocks.size());
  size_t end = kLayers.size() - 1;
  if (!name.starts_with(kLayers.substr(1)) && !name.starts_with(kBlocks.substr(1))) {
    const size_t found = std::min(name.find(kLayers), name.find(kBlocks));
    if (found == std::string_view::npos) return std::nullopt;
    end = found + kLayers.size();
  }
  LayerName split = {name.substr(0, end)};
  const auto [after, error] = std::from_chars(name.begin() + end, name.end(), split.layer);
  split.rest = {after, name.end()};
  if (error != std::errc() || split.layer < 0 || !split.rest.starts_with('.')) return std::nullopt;
  split.rest.remove_prefix(1);
  return split;
}

// Multi-token prediction, a vision tower, the model with which Qwen3-Omni speaks, and Diffusion
// Gemma's encoder, whose experts are tied to its decoder's.
bool IsSideModel(std::string_view stem) {
  return stem.starts_with("mtp") || stem.find(".mtp") != std::string_view::npos ||
         stem.find("vision") != std::string_view::npos || stem.starts_with("talker.") ||
         stem.ends_with("encoder.language_model.layers.");
}

// Any one such tensor is enough, so that a block that has lost the others is not taken for dense.
bool MarksExperts(std::string_view name, const StoredTensor& tensor,
                  const std::vector<std::string>& gates) {
  const auto is_stack = [&](const Form& form) { return name == form.up || name == form.down; };
  return name.starts_with("experts.") ||
         (tensor.shape.size() >= 3 && std::ranges::any_of(kRoutedForms, is_stack)) ||
         std::ranges::count(gates, name) > 0;
}

}  // namespace

absl::StatusOr<FoundLayers> FindLayers(const TensorIndex& index, const Block& block,
                                       std::optional<int> count) {
  const std::vector<std::string> names = absl::StrSplit(block.names, ' ');
  std::vector<std::string> gates = absl::StrSplit(block.gate, ' ');
  for (std::string& gate : gates) gate += ".weight";

  std::map<std::string_view, FoundLayers> stacks;
  std::map<std::string_view, std::set<int>> seen;
  for (const auto& [full_name, tensor] : index.tensors()) {
    const std::optional<LayerName> split = SplitName(full_name);
    if (!split || IsSideModel(split->stem) || (count && split->layer >= *count)) continue;
    seen[split->stem].insert(split->layer);
    for (const std::string& name : names) {
      if (!split->rest.starts_with(name + ".")) continue;
      FoundLayers& stack = stacks[split->stem];
      if (MarksExperts(split->rest.substr(BlockOwner(name).size()), tensor, gates)) {
        stack.blocks.emplace(split->layer, name);
      } else {
        stack.dense.insert(split->layer);
      }
    }
  }
  std::erase_if(stacks, [](const auto& named) { return named.second.blocks.empty(); });
  if (stacks.empty()) {
    return Invalid("has no layer with experts: no tensor is named like layers.N.", names.front(),
                   ".experts");
  }
  auto& [stem, found] = *stacks.begin();
  if (stacks.size() > 1) {
    return Invalid("has experts under both ", std::string(stem), "N and ",
                   std::string(stacks.rbegin()->first), "N, so a layer's number is ambiguous");
  }
  found.stem = stem;
  std::erase_if(found.dense,
                [&](int layer) { return stacks.begin()->second.blocks.contains(layer); });
  // A layer with neither a dense nor a MoE block is damaged. Planning that layer reports it.
  for (int layer = 0; layer < count.value_or(0); ++layer) seen[stem].insert(layer);
  for (const int layer : seen[stem]) {
    if (!found.dense.contains(layer)) found.blocks.emplace(layer, names.front());
  }
  return std::move(found);
}

}  // namespace moed::internal
