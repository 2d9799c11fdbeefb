// One call of any op, with the op's types erased, so that the server has a single path.
#pragma once

#include <any>
#include <cstddef>
#include <span>
#include <string_view>

#include "absl/container/inlined_vector.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "moed/kernels/core/op.h"
#include "moed/kernels/core/status_macros.h"
#include "moed/kernels/permute/permute.h"
#include "moed/server/runtime/bytes.h"
#include "moed/server/runtime/device.h"

namespace moed::server {

// Bytes of a buffer.
struct BufferSpan {
  std::byte* data = nullptr;
  size_t size = 0;
  bool on_host = false;
};

// One of an op's inputs or outputs, present or not.
struct Field {
  std::string_view name;
  Tensor* tensor = nullptr;  // has no data until the call runs
  Role role = Role::kIndices;
  BufferSpan buffer;      // where it is or goes, unless that is a message
  Pieces source;          // an input's bytes in the request
  Bytes* sink = nullptr;  // where to append an output's bytes, if the host needs them
};
using Fields = absl::InlinedVector<Field, internal::kMaxOutputs>;
using TensorList = absl::InlinedVector<const Tensor*, internal::kMaxOutputs>;

// Null when the op has no such field.
const Field* FindField(const Fields& fields, std::string_view name);
const Field* FindField(const Fields& fields, Role role);

// A copy of any op's options, which is equal only to equal options of the same op.
class AnyOptions {
 public:
  template <class Options>
  explicit AnyOptions(const Options& options) : value_(options), equal_(&Equal<Options>) {}

  bool operator==(const AnyOptions& other) const { return equal_(value_, other.value_); }

 private:
  template <class Options>
  static bool Equal(const std::any& own, const std::any& other) {
    const auto* options = std::any_cast<Options>(&other);
    return options != nullptr && *options == *std::any_cast<Options>(&own);
  }

  std::any value_;
  bool (*equal_)(const std::any&, const std::any&);
};

// Fill the inputs, Describe, and hand it to Runtime::Run.
class OpCall {
 public:
  OpCall() = default;
  virtual ~OpCall() = default;
  OpCall(const OpCall&) = delete;
  OpCall& operator=(const OpCall&) = delete;

  // In the order of the op's Visit. Resident inputs are not listed, since no call moves them.
  Fields& inputs() { return inputs_; }
  Fields& outputs() { return outputs_; }
  // The resident inputs, present or not.
  TensorList& residents() { return residents_; }
  bool UsesResidents() const { return !residents_.empty(); }

  // Checks the call, and shapes the outputs in `want`, or the default ones when it is empty.
  virtual absl::Status Describe(std::span<const std::string_view> want) = 0;
  // Also makes this output, if the described call can, and says whether it can.
  virtual bool AddOutput(std::string_view name) = 0;
  // The same for the output that Trim needs.
  bool AddRowCount();
  virtual absl::StatusOr<size_t> WorkspaceBytes() const = 0;
  // Quantizing may read a row more than once.
  virtual bool Quantizes() const = 0;
  virtual AnyOptions CopyOptions() const = 0;
  // The launches for the tensors as they are now.
  virtual Kernels Bind(const Tensor& workspace) const = 0;
  virtual void Trim(int64_t num_rows) = 0;

 protected:
  // Bounds a mask's rows by counting it, where the caller has not fixed them.
  void BoundChoices(const Tensor& mask, LayoutOptions& layout) const;

 private:
  Fields inputs_;
  Fields outputs_;
  TensorList residents_;
};

template <class Op>
class TypedCall final : public OpCall {
 public:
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

  typename Op::Options& options() { return options_; }
  // For setting the resident ones.
  typename Op::Inputs& op_inputs() { return op_inputs_; }

  absl::Status Describe(std::span<const std::string_view> want) override {
    if constexpr (requires { options_.unused_rows; }) options_.unused_rows = UnusedRows::kTrimmed;
    if constexpr (requires { op_inputs_.mask; }) BoundChoices(op_inputs_.mask, options_.layout);
    MOED_ASSIGN_OR_RETURN(possible_, Op::Describe(options_, op_inputs_));
    op_outputs_ = possible_;
    // Weights that are already in the rows come only on request, or they would be applied twice.
    if constexpr (requires { op_outputs_.row_weights, options_.weigh_input; }) {
      if (options_.weigh_input && want.empty()) {
        op_outputs_.row_weights = {};
        if constexpr (requires { op_outputs_.weights; }) op_outputs_.weights = {};
      }
    }
    return KeepOutputs(op_outputs_, want);
  }

  bool AddOutput(std::string_view name) override {
    bool possible = false;
    Op::Outputs::Visit(possible_, [&](std::string_view field, const Tensor& tensor, Role) {
      if (field != name || !tensor) return;
      *FindField(outputs(), name)->tensor = tensor;
      possible = true;
    });
    return possible;
  }

  absl::StatusOr<size_t> WorkspaceBytes() const override {
    return moed::WorkspaceBytes<Op>(options_, op_inputs_, op_outputs_);
  }

  bool Quantizes() const override {
    if constexpr (requires { options_.quantization.has_value(); }) {
      return options_.quantization.has_value();
    }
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

  void Trim([[maybe_unused]] int64_t num_rows) override {
    if constexpr (requires { &Op::Trim; }) Op::Trim(options_, num_rows, op_outputs_);
  }

 private:
  typename Op::Options options_;
  typename Op::Inputs op_inputs_;
  typename Op::Outputs possible_;
  typename Op::Outputs op_outputs_;
};

}  // namespace moed::server
