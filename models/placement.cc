#include "moed/models/placement.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "moed/kernels/core/status_macros.h"
#include "moed/models/errors.h"
#include "moed/models/read_file.h"
#include "nlohmann/json.hpp"

namespace moed {
namespace {

using internal::Invalid;
using internal::Within;
using nlohmann::json;

constexpr char kPlacementFormat[] = "moed-placement";
constexpr int kMaxPlacedNumber = 1'000'000;
constexpr int kMaxPlacementMib = 16;

// Null for a key that is absent.
const json& MemberOf(const json& object, const char* key) {
  static const json& absent = *new json();
  const auto found = object.find(key);
  return found == object.end() ? absent : *found;
}

absl::Status Unexpected(const char* name, const json& value, const std::string& expected) {
  if (value.is_null()) return Invalid(name, ": is missing, expected ", expected);
  // Printing a list or an object would recurse as deep as the file nests.
  const std::string shown = value.is_primitive() ? value.dump(-1, ' ', /*ensure_ascii=*/true)
                                                 : absl::StrCat("an ", value.type_name());
  return Invalid(name, ": is ", shown.substr(0, 64), ", expected ", expected);
}

absl::StatusOr<int> WholeNumber(const char* name, const json& value, int least, int most) {
  const double number = value.is_number() ? value.get<double>() : NAN;
  if (number >= least && number <= most && number == std::floor(number)) {
    return static_cast<int>(number);
  }
  return Unexpected(name, value, absl::StrCat("a whole number from ", least, " to ", most));
}

absl::Status CheckList(const char* name, const json& value) {
  if (!value.is_array()) return Unexpected(name, value, "a list");
  return value.empty() ? Invalid(name, ": is an empty list") : absl::OkStatus();
}

absl::StatusOr<std::vector<int>> ParseShard(const json& listed, int num_experts) {
  if (!listed.is_array()) return Unexpected("experts", listed, "a list");
  std::vector<int> experts;
  for (const json& expert : listed) {
    MOED_ASSIGN_OR_RETURN(experts.emplace_back(),
                          WholeNumber("an expert", expert, 0, num_experts - 1));
  }
  std::ranges::sort(experts);
  if (const auto twice = std::ranges::adjacent_find(experts); twice != experts.end()) {
    return Invalid("lists expert ", *twice, " twice");
  }
  return experts;
}

absl::Status ParseShards(const json& entry, LayerPlacement& layer) {
  MOED_ASSIGN_OR_RETURN(
      layer.num_experts,
      WholeNumber("num_experts", MemberOf(entry, "num_experts"), 1, kMaxPlacedNumber));
  const json& shards = MemberOf(entry, "shards");
  MOED_RETURN_IF_ERROR(CheckList("shards", shards));
  std::vector<bool> held(layer.num_experts);
  for (const json& listed : shards) {
    const std::string name = absl::StrCat("shard ", layer.shards.size());
    MOED_ASSIGN_OR_RETURN(layer.shards.emplace_back(),
                          Within(name, ParseShard(listed, layer.num_experts)));
    for (const int expert : layer.shards.back()) held[expert] = true;
  }
  const auto missing = std::find(held.begin(), held.end(), false);
  if (missing == held.end()) return absl::OkStatus();
  return Invalid("no shard holds expert ", missing - held.begin());
}

absl::StatusOr<std::vector<LayerPlacement>> ParseLayers(const json& entries) {
  MOED_RETURN_IF_ERROR(CheckList("layers", entries));
  std::vector<LayerPlacement> layers;
  for (const json& entry : entries) {
    const std::string position = absl::StrCat("layers[", layers.size(), "]");
    LayerPlacement& layer = layers.emplace_back();
    MOED_ASSIGN_OR_RETURN(
        layer.index,
        Within(position, WholeNumber("index", MemberOf(entry, "index"), 0, kMaxPlacedNumber)));
    MOED_RETURN_IF_ERROR(Within(absl::StrCat("layer ", layer.index), ParseShards(entry, layer)));
    if (const LayerPlacement& first = layers.front(); layer.shards.size() != first.shards.size()) {
      return Invalid("layer ", layer.index, ": has ", layer.shards.size(), " shards, but layer ",
                     first.index, " has ", first.shards.size());
    }
  }
  std::ranges::sort(layers, {}, &LayerPlacement::index);
  const auto twice = std::ranges::adjacent_find(layers, {}, &LayerPlacement::index);
  if (twice != layers.end()) return Invalid("lists layer ", twice->index, " twice");
  return layers;
}

}  // namespace

absl::StatusOr<ExpertPlacement> ExpertPlacement::Read(const std::string& path) {
  MOED_ASSIGN_OR_RETURN(const std::string text, ReadFile(path, kMaxPlacementMib));
  return Within(path, Parse(text));
}

absl::StatusOr<ExpertPlacement> ExpertPlacement::Parse(std::string_view text) {
  json root;
  try {
    root = json::parse(text);
  } catch (const json::exception& error) {
    return Invalid("is not JSON in UTF-8: ",
                   absl::CHexEscape(std::string(error.what()).substr(0, 200)));
  }
  if (const json& format = MemberOf(root, "format"); format != kPlacementFormat) {
    return Unexpected("format", format,
                      absl::StrCat("\"", kPlacementFormat, "\", as `moectl place` writes"));
  }
  MOED_ASSIGN_OR_RETURN(const int version,
                        WholeNumber("version", MemberOf(root, "version"), 1, kMaxPlacedNumber));
  if (version > kFormatVersion) {
    return Invalid("version: is ", version, ", but this release reads only up to ", kFormatVersion);
  }
  const json& fingerprint = MemberOf(root, "fingerprint");
  if (!fingerprint.is_string()) return Unexpected("fingerprint", fingerprint, "a string");
  ExpertPlacement placement = {.fingerprint = fingerprint};
  MOED_ASSIGN_OR_RETURN(placement.layers, ParseLayers(MemberOf(root, "layers")));
  return placement;
}

std::string ExpertPlacement::ToJson() const {
  const auto add_shard = [](std::string* out, const std::vector<int>& experts) {
    absl::StrAppend(out, "      [", absl::StrJoin(experts, ", "), "]");
  };
  const auto add_layer = [&](std::string* out, const LayerPlacement& layer) {
    absl::StrAppend(out, "    {\"index\": ", layer.index, ", \"num_experts\": ", layer.num_experts,
                    ", \"shards\": [\n", absl::StrJoin(layer.shards, ",\n", add_shard), "\n    ]}");
  };
  return absl::StrCat("{\n  \"format\": \"", kPlacementFormat,
                      "\",\n  \"version\": ", kFormatVersion,
                      ",\n  \"fingerprint\": ", json(fingerprint).dump(), ",\n  \"layers\": [\n",
                      absl::StrJoin(layers, ",\n", add_layer), "\n  ]\n}\n");
}

absl::Status ExpertPlacement::CheckMadeFor(std::string_view model_fingerprint, int shards) const {
  if (fingerprint != model_fingerprint) {
    return Invalid("was made for another model: its fingerprint is ",
                   absl::CHexEscape(fingerprint.substr(0, 64)), ", and this checkpoint's is ",
                   std::string(model_fingerprint));
  }
  if (layers.empty() || std::ssize(layers.front().shards) == shards) return absl::OkStatus();
  return Invalid("was made for ", layers.front().shards.size(), " shards, not for ", shards);
}

absl::StatusOr<std::vector<int>> ExpertPlacement::ExpertsOf(int layer, int num_experts,
                                                            int shard) const {
  const auto found = std::ranges::find(layers, layer, &LayerPlacement::index);
  if (found == layers.end()) return Invalid("does not place layer ", layer);
  if (found->num_experts != num_experts) {
    return Invalid("layer ", layer, ": num_experts is ", found->num_experts,
                   ", but the checkpoint has ", num_experts);
  }
  if (shard < 0 || shard >= std::ssize(found->shards)) return Invalid("has no shard ", shard);
  return found->shards[shard];
}

}  // namespace moed
