// From the ways that checkpoints store a matrix to the formats of ExpertMatrices.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "moed/kernels/experts/experts.h"
#include "moed/models/weights/layer_builder.h"

namespace moed::internal {

// Where one of the two matrices of some experts is stored.
struct MatrixSource {
  std::string owner;  // what all the names start with
  // The weights' names. With two, the second's rows follow the first's. A '#' stands for an
  // expert's number.
  std::vector<std::string> parts;
  int experts = 1;
  const std::vector<int>* held = nullptr;  // the ascending experts to load; null for all
  int stacked = 0;    // the size of the first axis, where one tensor has all the experts
  bool flat = false;  // that axis is merged with the next
  int64_t out = 0;    // of each part
  int64_t in = 0;
  bool transposed = false;  // stored as [in, out]
  bool halves = false;      // its one part holds all of gate and then all of up
  bool bias = false;
};

// `owner` and `part`, with the expert's number in its place.
std::string NameFor(const std::string& owner, const std::string& part, int expert);

// Whether the checkpoint has these weights, in any format.
bool HasWeights(const LayerBuilder& builder, const std::string& name);

// The format follows from the tensors that are there, and not from the config's lists of modules.
ExpertMatrices PlanMatrices(LayerBuilder& builder, const MatrixSource& source);

// As CheckpointLayer::format.
std::string FormatName(const ExpertMatrices& matrices);

}  // namespace moed::internal
