// What a model's MoE block computes, and the names that its checkpoints give to the parts.
#pragma once

#include <cstdint>
#include <string>

#include "moed/kernels/forward/forward.h"
#include "moed/models/config/settings.h"
#include "moed/models/model_options.h"

namespace moed::internal {

// What a config says of one layer's block.
struct BlockRules {
  ModelOptions routing;
  LayerOptions options;
  int hidden_size = 0;
  int inner_size = 0;
  int shared_inner_size = 0;
  bool shared_biases = false;
  bool halve_shared = false;
  // Why the block's gate is not one that Forward can run. Empty where it is.
  std::string foreign_gate;
};

// Where the width of the shared expert comes from.
enum class Shared : uint8_t {
  kAbsent,
  kLikeOneExpert,
  kByCount,  // a number of experts, which are stored as one wider one
  kByWidth,
};

// The axes of a tensor that stacks all experts' matrices. A single expert's are always [out, in].
enum class Axes : uint8_t {
  kOutIn,
  kInOut,
  // Both are in use under one name. Of gate_up and down at most one is square, so the other tells.
  kEither,
  // All of gate, up and down are [E * I, H].
  kInnerByHidden,
};

// A list of names is separated by spaces: the published name, then those that transformers uses.
struct Block {
  const char* names = "mlp";  // under `layers.N.`; the next three are under the block
  const char* gate = "gate";
  const char* score_bias = "gate.e_score_correction_bias";
  const char* shared_names = "shared_experts";
  const char* shared_beside = nullptr;  // another name for it, under `layers.N.`
  const char* shared_gate = nullptr;

  const char* hidden_key = "hidden_size";
  const char* section = nullptr;  // the nested object that has the keys below
  const char* inner_key = "moe_intermediate_size";
  const char* activation_key = "hidden_act";  // null where no setting changes the activation
  const char* activation = "silu";            // in the absence of that key
  const char* shared_biases_key = "mlp_bias";
  Shared shared = Shared::kAbsent;
  int shared_count = 1;  // in the absence of a key
  Axes axes = Axes::kOutIn;
  bool biases = false;  // on the gate and on the routed experts' matrices
  void (*adjust)(Settings& settings, BlockRules& rules) = nullptr;

  const char* refusal = nullptr;  // why Forward cannot run this block
};

ExpertActivation ReadActivation(Settings& settings, const Block& block);

// `settings` are those of the language model, for one layer.
BlockRules ReadBlock(Settings& settings, const Block& block, ModelOptions routing);

}  // namespace moed::internal
