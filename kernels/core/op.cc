#include "moed/kernels/core/op.h"

#include "absl/strings/escaping.h"
#include "moed/kernels/core/check.h"
#include "moed/kernels/core/unclaimed_fault.h"

namespace moed {

bool BuiltWithCuda() { return MOED_WITH_CUDA != 0; }

absl::Status FaultStatus(StatusWord word) {
  using internal::Invalid;
  const int64_t index = FaultIndexOf(word);
  switch (FaultOf(word)) {
    case Fault::kNone:
      return absl::OkStatus();
    case Fault::kBadSize:
      return Invalid("sizes", "the value at index ", index, " is negative or more than x's rows");
    case Fault::kSizesSum:
      return Invalid("sizes", "sum to ", index, "; expected the number of x's rows");
    case Fault::kBadOrder:
      return Invalid("order", "the value at index ", index,
                     " is out of range or repeated; expected a permutation");
    case Fault::kBadReplica:
      return Invalid("replicas", "the value at flat index ", index, " is past the last expert");
    case Fault::kBadExpertMap:
      return Invalid("expert_map", "the value at index ", index,
                     " is neither -1 nor below layout.local_experts");
    case Fault::kTooFewRows:
      return Invalid("layout.rows", "too few: the choices need ", index,
                     " rows; give more, or set layout.truncate");
    case Fault::kBadRow:
      return Invalid("slot_rows", "the value at flat index ", index,
                     " is neither -1 nor one of y's rows");
    case Fault::kPlanMismatch:
      return Invalid("slot_rows", "row ", index,
                     " is named twice, or not by the token that row_tokens gives it");
    case Fault::kBadScale:
      return Invalid("scales", "the value at index ", index, " is not positive and finite");
    case Fault::kBadCount:
      return Invalid("counts", "the value at index ", index,
                     " is negative or more than an expert's share of x's rows");
    case Fault::kBadTotal:
      return Invalid("total_counts", "the value at flat index ", index,
                     " is negative or not finite");
  }
  return absl::InternalError(absl::StrCat("status word ", word, " was not zeroed before the call"));
}

absl::Status TakeCudaFault() {
  const absl::Status fault = FaultStatus(internal::TakeUnclaimedFault());
  if (fault.ok()) return absl::OkStatus();
  return {fault.code(), absl::StrCat(fault.message(), " (found on the GPU by an earlier call)")};
}

namespace internal {

absl::Status RunStages(Context context, int stages, absl::FunctionRef<void(Launcher&)> enqueue) {
  StatusWord own_fault = 0;
  if (context.status == nullptr && context.device == DeviceKind::kCpu) {
    context.status = &own_fault;
  } else if (context.status == nullptr) {
    MOED_RETURN_IF_ERROR(TakeCudaFault());
    MOED_ASSIGN_OR_RETURN(context.status, UnclaimedFaultWord());
  }
  Launcher launcher(context, stages);
  enqueue(launcher);
  MOED_RETURN_IF_ERROR(launcher.status());
  return FaultStatus(own_fault);
}

void Launcher::FailLaunch(const char* cause) {
  status_ = absl::UnavailableError(absl::StrCat("CUDA launch failed: ", cause));
}

absl::Status CheckPointer(std::string_view name, const Tensor& tensor) {
  if (tensor.data == nullptr && tensor.bytes() != 0) return Invalid(name, "has a null pointer");
  if (reinterpret_cast<uintptr_t>(tensor.data) % SizeOf(tensor.dtype) != 0) {
    return Invalid(name, "is not aligned to its ", SizeOf(tensor.dtype), "-byte elements");
  }
  return absl::OkStatus();
}

void MemoryCheck::Add(const char* name, const Tensor& tensor, bool written) {
  status_.Update(CheckPointer(name, tensor));
  const auto begin = reinterpret_cast<uintptr_t>(tensor.data);
  const uintptr_t end = begin + tensor.bytes();
  if (begin == end) return;
  for (const Range& other : std::span(written_.data(), count_)) {
    if (begin >= other.end || other.begin >= end) continue;
    status_.Update(Invalid(other.name, "is written, but overlaps ",
                           written ? "the output " : "the input ", name, " by ",
                           std::min(end, other.end) - std::max(begin, other.begin), " bytes"));
  }
  if (written) written_.at(count_++) = {name, begin, end};
}

absl::Status CheckOutput(std::string_view name, const Tensor& given, const Tensor& described) {
  if (!described) return Invalid(name, "is not an output of this call");
  if (given.dtype == described.dtype && given.shape == described.shape) return absl::OkStatus();
  return Invalid(name, "is ", Name(given.dtype), " ", given.shape.ToString(), "; expected ",
                 Name(described.dtype), " ", described.shape.ToString());
}

absl::Status CheckWorkspace(const Context& context, size_t needed) {
  const size_t given = context.workspace == nullptr ? 0 : context.workspace_bytes;
  if (given < needed) return Invalid("workspace", "has ", given, " bytes; expected ", needed);
  if (needed != 0 && reinterpret_cast<uintptr_t>(context.workspace) % kWorkspaceAlignment != 0) {
    return Invalid("workspace", "is not aligned to ", kWorkspaceAlignment, " bytes");
  }
  return absl::OkStatus();
}

absl::Status UnknownOutput(std::string_view name, std::string_view available) {
  constexpr size_t kMostShown = 64;
  return Invalid("want", "\"", absl::CEscape(std::string(name.substr(0, kMostShown))),
                 "\" is not an output of this call, which has ", std::string(available));
}

}  // namespace internal
}  // namespace moed
