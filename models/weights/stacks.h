// Finds the tensors that each expert has of a matrix, and stacks them in a layer's block.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "moed/models/weights/layer_builder.h"

namespace moed::internal {

// Where one of the two matrices of some experts is stored.
struct MatrixSource {
  int64_t held_experts() const { return held == nullptr ? experts : std::ssize(*held); }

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

// How a tensor's name follows from the weights': `after_module` takes the place of ".weight", and
// otherwise `suffix` is appended.
struct Naming {
  std::string Of(const std::string& weights) const;
  // That of the first part of the first expert.
  std::string Of(const MatrixSource& source) const;

  const char* suffix = "";
  const char* after_module = nullptr;
};

// A tensor that each part of each expert has.
struct Component {
  Naming naming;
  DtypeNames dtypes;
  std::vector<int64_t> shape;  // rows first, unless it is transposed
  bool transposed = false;
  bool shared = false;  // a stack has one for all its experts
};

// A component of [out, in] values, which is stored the other way round if the weights are.
Component LikeWeights(const MatrixSource& source, Naming naming, DtypeNames dtypes, int64_t out,
                      int64_t in);

// Whether the first expert has it.
inline bool HasComponent(const LayerBuilder& builder, const MatrixSource& source, Naming naming) {
  return builder.Find(naming.Of(source)) != nullptr;
}

// Checks the component of every expert and part, and gives those of the held experts in order.
std::vector<StoredMatrix> Locate(LayerBuilder& builder, const MatrixSource& source,
                                 const Component& component);

// Room for a tensor of `shape` for each part of each held expert. An expert's parts are joined
// along the first axis. It is absent after an error, when the sizes could be anything.
Tensor AllocateStack(LayerBuilder& builder, const MatrixSource& source, DType dtype,
                     std::vector<int64_t> shape);

// Adds a copy of each matrix into its equal share of `stack`. With `whole`, `convert` gets each
// matrix in one piece.
void FillStack(LayerBuilder& builder, const std::vector<StoredMatrix>& matrices,
               const Tensor& stack, const Conversion& convert = {}, bool whole = false);

// Those three steps.
Tensor Gather(LayerBuilder& builder, const MatrixSource& source, const Component& component,
              DType dtype, const std::vector<int64_t>& shape, const Conversion& convert = {},
              bool whole = false);

// For a component of one float, which fills F32 values of `shape`.
Tensor GatherScalars(LayerBuilder& builder, const MatrixSource& source, Naming naming,
                     const std::vector<int64_t>& shape, bool reciprocal = false);

// Lets a component go unread.
void LeaveComponent(LayerBuilder& builder, const MatrixSource& source, Naming naming);

}  // namespace moed::internal
