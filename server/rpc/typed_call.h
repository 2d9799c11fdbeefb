// The OpCall of any op, made from the op's own description.
#pragma once

#include <algorithm>
#include <memory>
#include <optional>

#include "moed/kernels/core/limits.h"
#include "moed/kernels/core/status_macros.h"
#include "moed/kernels/permute/permute.h"
#include "moed/server/runtime/base/size_class.h"
#include "moed/server/runtime/lanes/op_call.h"

namespace moed::server {

// A bound on the choices of the call's mask, if it has one. Only a mask in the message is counted.
inline std::optional<int> CountChoices(const Fields& inputs) {
  for (const Field& mask : inputs) {
    if (!Has(mask.role, Role::kMask) || !*mask.tensor || mask.buffer.data != nullptr) continue;
    const int64_t entries = mask.tensor->bytes();
    int64_t set = entries;
    for (const std::string_view piece : mask.source) set -= std::ranges::count(piece, 0);
    // The count is rounded up, so that batches with about as many choices share a graph.
    return static_cast<int>(std::min({static_cast<int64_t>(SizeClass(set)), entries, kMaxRows}));
  }
  return std::nullopt;
}

template <class Op>
class TypedCall final : public OpCall {
 public:
  using Options = typename Op::Options;

  TypedCall() {
    Op::Inputs::Visit(op_inputs_, [&](std::string_view name, Tensor& tensor, Role role) {
      if (Has(role, Role::kResident)) {
        residents().push_back(&tensor);
      } else {
        inputs().push_back({name, &tensor, role});
      }
    });
    Op::Outputs::Visit(op_outputs_, [&](std::string_view name, Tensor& tensor, Role role) {
      outputs().push_back({name, &tensor, role});
    });
  }

  Options& options() { return options_; }
  // For setting the resident ones.
  typename Op::Inputs& op_inputs() { return op_inputs_; }

  std::unique_ptr<OpCall> Twin() const override {
    auto twin = std::make_unique<TypedCall>();
    twin->options_ = options_;
    twin->op_inputs_ = op_inputs_;
    return twin;
  }

  absl::Status Describe(std::span<const std::string_view> want) override {
    if constexpr (kWritesRows) options_.unused_rows = UnusedRows::kTrimmed;
    if constexpr (requires { options_.layout.max_choices; }) {
      if (!options_.layout.rows) options_.layout.max_choices = CountChoices(inputs());
    }
    MOED_ASSIGN_OR_RETURN(described_, Op::Describe(options_, op_inputs_));
    op_outputs_ = described_;
    if constexpr (kWritesRows) {
      // Weights that are already in the rows come only on request, or they would be applied twice.
      if (options_.weigh_input && want.empty()) {
        for (const Field& output : outputs()) {
          if (Has(output.role, Role::kWeights)) *output.tensor = Tensor();
        }
      }
    }
    return KeepOutputs(op_outputs_, want);
  }

  absl::StatusOr<size_t> WorkspaceBytes() const override {
    return moed::WorkspaceBytes<Op>(options_, op_inputs_, op_outputs_);
  }

  bool Quantizes() const override {
    if constexpr (kWritesRows) return options_.quantization.has_value();
    return requires { options_.quantization; };
  }

  AnyOptions CopyOptions() const override { return AnyOptions(options_); }

  Kernels Bind(const Tensor& workspace) const override {
    return [options = options_, in = op_inputs_, out = op_outputs_, workspace](Context context) {
      context.workspace = workspace.data;
      context.workspace_bytes = workspace.bytes();
      return Run<Op>(options, in, out, context);
    };
  }

  void Trim([[maybe_unused]] int64_t rows) override {
    if constexpr (requires { &Op::Trim; }) Op::Trim(options_, rows, op_outputs_);
  }

 private:
  static constexpr bool kWritesRows = std::is_base_of_v<RowOptions, Options>;

  Tensor Described(size_t output) const override {
    Tensor found;
    size_t index = 0;
    Op::Outputs::Visit(described_, [&](const char*, const Tensor& tensor, Role) {
      if (index++ == output) found = tensor;
    });
    return found;
  }

  Options options_;
  typename Op::Inputs op_inputs_;
  typename Op::Outputs described_;
  typename Op::Outputs op_outputs_;
};

}  // namespace moed::server
