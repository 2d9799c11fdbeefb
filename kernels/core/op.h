// What all ops share. An op is a struct such as Route:
//
//   Route::Options, Route::Inputs, Route::Outputs   plain structs; an absent tensor is left out
//   Route::Describe(options, inputs)                checks a call; gives every output it can make
//   Inputs::Visit(inputs, f), Outputs::Visit        call f(name, tensor, Role) for each field
//
// A caller describes, keeps the outputs that it wants, gives each one memory, and runs:
//
//   Route::Outputs outputs = *Route::Describe(options, inputs);
//   KeepOutputs(outputs);
//   ... set each output's data, and a workspace of WorkspaceBytes<Route>(options, inputs, outputs)
//   Run<Route>(options, inputs, outputs, context);
//
// On CUDA, Run never allocates, synchronises or reads device memory, so a graph can capture it.
// Outputs must not overlap each other or an input.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <span>
#include <string>
#include <string_view>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "moed/kernels/core/context.h"
#include "moed/kernels/core/launcher.h"
#include "moed/kernels/core/role.h"
#include "moed/kernels/core/tensor.h"

namespace moed {

// OK for zero; otherwise INVALID_ARGUMENT that names the field and the index.
absl::Status FaultStatus(StatusWord word);

namespace internal {

constexpr size_t kMaxOutputs = 32;

absl::Status CheckPointer(std::string_view name, const Tensor& tensor);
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
  const absl::StatusOr<typename Op::Outputs> described = Op::Describe(options, inputs);
  if (!described.ok()) return described.status();
  std::array<const Tensor*, internal::kMaxOutputs> expected{};
  size_t count = 0;
  Op::Outputs::Visit(*described, [&](std::string_view, const Tensor& tensor, Role) {
    expected.at(count++) = &tensor;
  });
  absl::Status status;
  count = 0;
  Op::Outputs::Visit(outputs, [&](std::string_view name, const Tensor& tensor, Role) {
    if (tensor) status.Update(internal::CheckOutput(name, tensor, *expected[count]));
    ++count;
  });
  if (!status.ok()) return status;
  internal::Launcher measure;
  Op::Enqueue(options, inputs, outputs, measure);
  return measure.used();
}

// Checks the call and runs it: to completion on the CPU, in stream order on CUDA.
template <class Op>
absl::Status Run(const typename Op::Options& options, const typename Op::Inputs& inputs,
                 const typename Op::Outputs& outputs, const Context& context) {
  const absl::StatusOr<size_t> needed = WorkspaceBytes<Op>(options, inputs, outputs);
  if (!needed.ok()) return needed.status();
  absl::Status status = internal::CheckWorkspace(context, *needed);
  const auto check = [&](std::string_view name, const Tensor& tensor, Role) {
    if (tensor) status.Update(internal::CheckPointer(name, tensor));
  };
  Op::Inputs::Visit(inputs, check);
  Op::Outputs::Visit(outputs, check);
  if (!status.ok()) return status;
  internal::Launcher launcher(context);
  Op::Enqueue(options, inputs, outputs, launcher);
  return launcher.status();
}

}  // namespace moed
