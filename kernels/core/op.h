// What all ops share. An op is a struct such as Route:
//
//   Route::Options, Route::Inputs, Route::Outputs   plain structs; an absent tensor is left out
//   Route::Describe(options, inputs)                checks a call; gives every output it can make
//   Inputs::Visit(inputs, f), Outputs::Visit        call f(name, tensor, Role) for each field
//   Options::Visit(options, f)                      calls f(name, member), as options.h says
//
// A caller describes, keeps the outputs that it wants, gives each one memory, and runs:
//
//   Route::Outputs outputs = *Route::Describe(options, inputs);
//   KeepOutputs(outputs);
//   ... set each output's data, and a workspace of WorkspaceBytes<Route>(options, inputs, outputs)
//   Run<Route>(options, inputs, outputs, context);
//
// On CUDA, Run never synchronises, and neither allocates nor reads device memory, so a graph can
// capture it. It refuses outputs or a workspace that overlap each other or an input.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <span>
#include <string>
#include <string_view>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "moed/kernels/core/context.h"
#include "moed/kernels/core/launcher.h"
#include "moed/kernels/core/options.h"
#include "moed/kernels/core/role.h"
#include "moed/kernels/core/tensor.h"

namespace moed {

// OK for zero; otherwise INVALID_ARGUMENT that names the field and the index.
absl::Status FaultStatus(StatusWord word);

// The fault, if any, that a GPU call without Context::status has found so far and that no call has
// returned. It does not wait, so synchronise first to check a program's last calls.
absl::Status TakeCudaFault();

namespace internal {

constexpr size_t kMaxOutputs = 32;

absl::Status CheckPointer(std::string_view name, const Tensor& tensor);

// Checks the pointers of a call's tensors. The written ones come first.
class MemoryCheck {
 public:
  void Add(const char* name, const Tensor& tensor, bool written);
  const absl::Status& status() const { return status_; }

 private:
  struct Range {
    const char* name;
    uintptr_t begin;
    uintptr_t end;
  };

  std::array<Range, kMaxOutputs + 1> written_;
  size_t count_ = 0;
  absl::Status status_;
};

absl::Status RunStages(Context context, int stages, absl::FunctionRef<void(Launcher&)> enqueue);
absl::Status CheckOutput(std::string_view name, const Tensor& given, const Tensor& described);
absl::Status CheckWorkspace(const Context& context, size_t needed);
absl::Status UnknownOutput(std::string_view name, std::string_view available);

template <class Outputs>
absl::Status CheckWanted(const Outputs& outputs, std::string_view wanted) {
  bool found = false;
  Outputs::Visit(outputs, [&](std::string_view name, const Tensor& tensor, Role) {
    found = found || (tensor && name == wanted);
  });
  if (found) return absl::OkStatus();
  std::string available;
  Outputs::Visit(outputs, [&](std::string_view name, const Tensor& tensor, Role) {
    if (tensor) available.append(available.empty() ? "" : ", ").append(name);
  });
  return UnknownOutput(wanted, available);
}

// Checks a call's shapes, and goes through its stages without running them.
template <class Op>
absl::StatusOr<Launcher> Measure(const typename Op::Options& options,
                                 const typename Op::Inputs& inputs,
                                 const typename Op::Outputs& outputs) {
  const absl::StatusOr<typename Op::Outputs> described = Op::Describe(options, inputs);
  if (!described.ok()) return described.status();
  std::array<const Tensor*, kMaxOutputs> expected{};
  size_t count = 0;
  Op::Outputs::Visit(*described, [&](std::string_view, const Tensor& tensor, Role) {
    expected.at(count++) = &tensor;
  });
  absl::Status status;
  count = 0;
  Op::Outputs::Visit(outputs, [&](std::string_view name, const Tensor& tensor, Role) {
    if (tensor) status.Update(CheckOutput(name, tensor, *expected[count]));
    ++count;
  });
  if (!status.ok()) return status;
  Launcher measure;
  Op::Enqueue(options, inputs, outputs, measure);
  return measure;
}

}  // namespace internal

// Clears all outputs but those named in `want`, or all but the default ones when it is empty.
template <class Outputs>
absl::Status KeepOutputs(Outputs& outputs, std::span<const std::string_view> want = {}) {
  for (const std::string_view name : want) {
    if (absl::Status status = internal::CheckWanted(outputs, name); !status.ok()) return status;
  }
  Outputs::Visit(outputs, [&](std::string_view name, Tensor& tensor, Role role) {
    const bool keep = want.empty() ? !Has(role, Role::kOnRequest)
                                   : std::find(want.begin(), want.end(), name) != want.end();
    if (!keep) tensor = Tensor();
  });
  return absl::OkStatus();
}

// The scratch that a call needs on either device. Depends on shapes and dtypes, not on pointers.
template <class Op>
absl::StatusOr<size_t> WorkspaceBytes(const typename Op::Options& options,
                                      const typename Op::Inputs& inputs,
                                      const typename Op::Outputs& outputs) {
  const absl::StatusOr<internal::Launcher> measured =
      internal::Measure<Op>(options, inputs, outputs);
  if (!measured.ok()) return measured.status();
  return measured->used();
}

// Checks the call and runs it: to completion on the CPU, in stream order on CUDA.
template <class Op>
absl::Status Run(const typename Op::Options& options, const typename Op::Inputs& inputs,
                 const typename Op::Outputs& outputs, const Context& context) {
  const absl::StatusOr<internal::Launcher> measured =
      internal::Measure<Op>(options, inputs, outputs);
  if (!measured.ok()) return measured.status();
  if (absl::Status status = internal::CheckWorkspace(context, measured->used()); !status.ok()) {
    return status;
  }
  internal::MemoryCheck memory;
  memory.Add("workspace", {context.workspace, DType::kU8, {static_cast<int64_t>(measured->used())}},
             true);
  Op::Outputs::Visit(outputs, [&](const char* name, const Tensor& tensor, Role) {
    if (tensor) memory.Add(name, tensor, true);
  });
  Op::Inputs::Visit(inputs, [&](const char* name, const Tensor& tensor, Role) {
    if (tensor) memory.Add(name, tensor, false);
  });
  if (!memory.status().ok()) return memory.status();
  return internal::RunStages(context, measured->stages(), [&](internal::Launcher& launcher) {
    Op::Enqueue(options, inputs, outputs, launcher);
  });
}

}  // namespace moed
