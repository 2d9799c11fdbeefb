#include "moed/server/self_test.h"

#include <array>
#include <new>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "moed/kernels/core/status_macros.h"
#include "moed/kernels/unpermute/unpermute.h"

namespace moed::server {
namespace {

// One token that is the sum of two rows.
struct SelfTestTensors {
  alignas(16) std::array<float, 2> y = {2, 3};
  alignas(16) std::array<int32_t, 2> slot_rows = {0, 1};
  alignas(16) float x = 0;
};

absl::Status SumTwoRows(Device& device) {
  device.Activate();
  MOED_ASSIGN_OR_RETURN(std::byte* const memory,
                        device.Allocate(MemoryKind::kPinned, sizeof(SelfTestTensors)));
  const absl::Cleanup release = [&] { device.Free(MemoryKind::kPinned, memory); };
  auto* const tensors = new (memory) SelfTestTensors;
  Unpermute::Inputs inputs;
  inputs.y = {tensors->y.data(), DType::kF32, {2, 1}};
  inputs.slot_rows = {tensors->slot_rows.data(), DType::kI32, {1, 2}};
  Unpermute::Outputs outputs;
  outputs.x = {&tensors->x, DType::kF32, {1, 1}};
  MOED_ASSIGN_OR_RETURN(const std::unique_ptr<Stream> stream, device.NewStream());
  absl::Status status = stream->Launch({.kernels = [&](const Context& context) {
    return Run<Unpermute>({}, inputs, outputs, context);
  }});
  status.Update(stream->Wait());
  MOED_RETURN_IF_ERROR(status);
  if (tensors->x == 5) return absl::OkStatus();
  return absl::InternalError(absl::StrCat("2 + 3 came out as ", tensors->x));
}

}  // namespace

absl::Status ProveKernels(Device& device) {
  const absl::Status status = SumTwoRows(device);
  if (status.ok()) return absl::OkStatus();
  return absl::FailedPreconditionError(absl::StrCat(
      device.info().description, " cannot run this build's kernels (", status.message(),
      "); check that it was built with this GPU in MOED_CUDA_ARCHITECTURES"));
}

}  // namespace moed::server
