// The names that checkpoints give to experts' matrices.
#pragma once

namespace moed::internal {

struct Form {
  const char* gate;  // null where `up` holds both, or where experts have no gate matrix
  const char* up;
  const char* down;
  bool fused = false;  // `up` holds both
};

// Under the block. A '#' stands for an expert's number; without one, the experts are stacked.
inline constexpr Form kRoutedForms[] = {
    {"experts.#.gate_proj.weight", "experts.#.up_proj.weight", "experts.#.down_proj.weight"},
    {"experts.#.w1.weight", "experts.#.w3.weight", "experts.#.w2.weight"},
    {nullptr, "experts.gate_up_proj", "experts.down_proj", true},
    {nullptr, "experts.up_proj", "experts.down_proj"},               // Nemotron-H
    {nullptr, "input_linear.weight", "output_linear.weight", true},  // Granite
    {nullptr, "experts.fc1.weight", "experts.fc2.weight", true},     // Aria
    {"gate_proj.weight", "up_proj.weight", "down_proj.weight"},      // Step
    {"experts.mlp.w1", "experts.mlp.v1", "experts.mlp.w2"},          // DBRX
};

// Under the shared expert.
inline constexpr Form kSharedForms[] = {
    {"gate_proj.weight", "up_proj.weight", "down_proj.weight"},
    {"linear_gate.weight", "up_proj.weight", "down_proj.weight"},  // Hy4, as transformers saves it
    {"w1.weight", "w3.weight", "w2.weight"},
    {nullptr, "gate_up_proj.weight", "down_proj.weight", true},
};

}  // namespace moed::internal
