#pragma once

#include "moed/kernels/core/op.h"

namespace moed {

// Reorders runs of rows: the i-th chunk of y is chunk order[i] of x.
struct SortChunks {
  static constexpr std::string_view kName = "sort_chunks";

  struct Options {
    static void Visit(auto& /*self*/, auto&& /*visit*/) {}
    bool operator==(const Options&) const = default;
  };

  struct Inputs {
    Tensor x;        // [T, H], any dtype
    Tensor sizes;    // [C], which sum to T
    Tensor order;    // [C], a permutation
    Tensor weights;  // [T]

    static void Visit(auto& self, auto&& visit) {
      visit("x", self.x, Role::kRows);
      visit("sizes", self.sizes, Role::kIndices);
      visit("order", self.order, Role::kIndices);
      visit("weights", self.weights, Role::kWeights);
    }
  };

  struct Outputs {
    Tensor y;            // [T, H]
    Tensor row_weights;  // [T] F32, with weights
    Tensor slot_rows;    // [T, 1] I32, with which Unpermute undoes it

    static void Visit(auto& self, auto&& visit) {
      visit("y", self.y, Role::kRows);
      visit("row_weights", self.row_weights, Role::kWeights | Role::kValues);
      visit("slot_rows", self.slot_rows, Role::kIndices);
    }
  };

  static absl::StatusOr<Outputs> Describe(const Options& options, const Inputs& inputs);
  static void Enqueue(const Options& options, const Inputs& inputs, Outputs outputs,
                      internal::Launcher& launcher);
};

}  // namespace moed
