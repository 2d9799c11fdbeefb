// The steps of one call from Python, in their order, for any op.
#pragma once

#include <array>
#include <span>
#include <vector>

#include "moed/kernels/core/op.h"
#include "moed/python/native/devices.h"
#include "moed/python/native/tensors.h"

namespace moed::python {

// One of an op's inputs or outputs.
struct Field {
  const char* name;
  nb::handle key;  // the name as a Python string
  size_t offset;   // of its Tensor in the op's Inputs or Outputs
  Role role;
  bool plan_table = false;

  Tensor& In(void* fields) const {
    return *reinterpret_cast<Tensor*>(static_cast<std::byte*>(fields) + offset);
  }
};

// An op's Inputs or Outputs without their type.
struct Fields {
  std::span<const Field> list;
  void* values;
};

enum class Mode : uint8_t {
  kDescribe,  // an input is a pair of a dtype's name and a shape, and so is an output
  kRun,       // each output is a tensor with memory of its own
  // Like kRun, but declines a call that must go through PyTorch's dispatcher. Without `want`, a
  // plan's tables share one block, and the output "_tables" gives each table's block, offset and
  // shape.
  kTryRun,
};

class Call {
 public:
  Call(nb::handle arguments, Mode mode) : arguments_(arguments), mode_(mode) {}

  // False if the call is declined.
  bool ReadInputs(Fields inputs);
  // Clears the described outputs that neither `want` nor `out` asks for.
  void SelectOutputs(Fields outputs);
  void AllocateOutputs(Fields outputs, size_t workspace_bytes);
  void Run(Launch launch);

  const nb::dict& results() const { return results_; }

 private:
  void TakeGivenOutputs(nb::handle out, Fields outputs);
  View CheckedView(const char* name, const Framework& framework, nb::handle tensor) const;
  nb::object Allocate(Tensor& tensor, bool zeroed);

  nb::handle arguments_;
  Mode mode_;
  Fields inputs_{};
  nb::dict results_;
  std::array<bool, internal::kMaxOutputs> given_{};
  bool has_want_ = false;

  // The first input decides where the call runs and what kind of tensors it returns.
  const Field* first_ = nullptr;
  const Framework* framework_ = nullptr;
  Device device_;
  nb::handle first_tensor_;

  Context context_;
  nb::object block_;                // the workspace, then the plan's tables
  std::vector<nb::object> copies_;  // of inputs that were not contiguous
};

}  // namespace moed::python
