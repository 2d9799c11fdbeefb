// The plain version of each op: scalar, slow, and sharing no arithmetic with the kernels.
//
//   const Tensors in = {{"y", ...}, {"slot_rows", ...}};
//   const Answer want = Compute(options, InputsOf<Unpermute>(in));
//   absl::Status same = Compare(want, got);
//
// Inputs are in host memory, and must be ones that the op's Describe accepts.
#pragma once

#include "moed/kernels/kernels.h"
#include "moed/tests/reference/answer.h"
#include "moed/tests/reference/host_tensor.h"

namespace moed::reference {

// R, where the layout does not fix it.
enum class Rows : uint8_t {
  kBound,    // as the library sizes its outputs
  kTrimmed,  // num_rows, as after Trim and from the server
};

// Route's logical ids and its weights, both [T, K'].
struct Selection {
  HostTensor ids;
  HostTensor weights;
};

// Routes in float64.
Selection Select(const RouterOptions& router, const Route::Inputs& inputs);

// OK when `got` is as close to Select's answer as Route promises to be.
absl::Status CheckSelection(const RouterOptions& router, const Route::Inputs& inputs,
                            const Selection& got);

// All else in Route and Dispatch follows exactly from a selection, so check the kernel's own and
// pass it here. `expert_load` is what the call adds.
Answer Compute(const Route::Options& options, const Route::Inputs& inputs,
               const Selection& selection, Rows rows = Rows::kBound);
Answer Compute(const Dispatch::Options& options, const Dispatch::Inputs& inputs,
               const Selection& selection);

Answer Compute(const Plan::Options& options, const Plan::Inputs& inputs, Rows rows = Rows::kBound);
// Here and in Dispatch, UnusedRows::kTrimmed gives the trimmed outputs.
Answer Compute(const Permute::Options& options, const Permute::Inputs& inputs);
Answer Compute(const Unpermute::Options& options, const Unpermute::Inputs& inputs);
Answer Compute(const Quantize::Options& options, const Quantize::Inputs& inputs);
Answer Compute(const SortChunks::Options& options, const SortChunks::Inputs& inputs);

// In float64, with slack for the roundings that the kernels may make on values of about unit size.
Answer Compute(const Experts::Options& options, const Experts::Inputs& inputs);
// Only `x`, from given ids and weights. Check the kernel's own against GateLogits and pass them.
Answer Compute(const Forward::Options& options, const Forward::Inputs& inputs);
HostTensor GateLogits(const Forward::Inputs& inputs);

Answer Compute(const RouteGradient::Options& options, const RouteGradient::Inputs& inputs);
Answer Compute(const PermuteGradient::Options& options, const PermuteGradient::Inputs& inputs);
Answer Compute(const UnpermuteGradient::Options& options, const UnpermuteGradient::Inputs& inputs);

}  // namespace moed::reference
