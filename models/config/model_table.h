#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "moed/models/config/block.h"
#include "moed/models/config/settings.h"
#include "moed/models/model_options.h"

namespace moed::internal {

enum class Renormalize : uint8_t { kNever, kAlways, kOnByDefault, kOffByDefault };

// What the routers of several models have in common.
struct Family {
  Score score;
  Renormalize renormalize;
  bool biased = false;
  int group_terms = 0;  // 0 where the router has no groups
};

// The values that transformers' configuration class gives to absent keys; 0 where it has none.
struct Defaults {
  int experts = 0;
  int top_k = 0;
  double scale = 0;  // 0 where the model has no scale
  int groups = 0;
  int top_groups = 0;
};

// What sets a model apart from its family.
struct Quirks {
  const char* scale_key = "routed_scaling_factor";
  const char* section = nullptr;     // the nested object that has the router's settings
  const char* enabled_by = nullptr;  // a flag without which the model is dense
  const char* layers_key = "num_hidden_layers";
  bool by_modality = false;  // its lists are for text and images, of which text is read
  void (*adjust)(Settings& settings, ModelOptions& model) = nullptr;
};

struct Model {
  const char* types;  // values of model_type, separated by spaces
  Family family;
  Defaults defaults;
  const Block& block;
  Quirks quirks;
};

std::span<const Model> Models();
std::vector<std::string> TypesOf(const Model& model);

}  // namespace moed::internal
