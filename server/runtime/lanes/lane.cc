#include "moed/server/runtime/lanes/lane.h"

#include <algorithm>
#include <cstring>
#include <new>
#include <utility>

#include "absl/container/inlined_vector.h"
#include "absl/strings/str_cat.h"
#include "moed/kernels/core/interruption.h"
#include "moed/kernels/core/status_macros.h"
#include "moed/server/runtime/base/quota.h"

namespace moed::server {
namespace {

Home HomeOf(const Field& field) {
  if (field.buffer.data == nullptr) return Home::kMessage;
  return field.buffer.on_host ? Home::kHostBuffer : Home::kDeviceBuffer;
}

}  // namespace

// One op's steps on a lane, and the memory that it borrows for them.
class Lane::Execution {
 public:
  Execution(Lane& lane, OpCall& call)
      : lane_(lane), stream_(*lane.stream_), call_(call), transfers_(lane.NewTransfers()) {}

  absl::Status Run(AcceptOutputs accept_outputs, StageClock& clock) {
    MOED_RETURN_IF_ERROR(ListOperands());
    MOED_RETURN_IF_ERROR(Reserve());
    for (size_t i = 0; i < fields_.size(); ++i) {
      if (operands_[i].flow == Flow::kInput) {
        MOED_RETURN_IF_ERROR(BringIn(operands_[i], *fields_[i]));
      } else {
        PlanWayOut(operands_[i], *fields_[i]);
      }
    }
    clock.End(Stage::kCopyIn);
    MOED_RETURN_IF_ERROR(Compute());
    clock.End(Stage::kCompute);
    Trim();
    MOED_RETURN_IF_ERROR(accept_outputs());
    MOED_RETURN_IF_ERROR(TakeOut());
    clock.End(Stage::kCopyOut);
    return absl::OkStatus();
  }

 private:
  absl::Status ListOperands() {
    call_.AddOutput(Role::kRowCount);
    MOED_ASSIGN_OR_RETURN(const size_t workspace_bytes, call_.WorkspaceBytes());
    workspace_ = Tensor(DType::kU8, {static_cast<int64_t>(workspace_bytes)});
    for (const Field& input : call_.inputs()) List(input, Flow::kInput);
    for (const Field& output : call_.outputs()) List(output, Flow::kOutput);
    operands_.push_back({.tensor = &workspace_, .flow = Flow::kScratch});
    return absl::OkStatus();
  }

  void List(const Field& field, Flow flow) {
    if (!*field.tensor) return;
    const bool fetched = field.sink != nullptr || Has(field.role, Role::kRowCount);
    const bool single_pass =
        Has(field.role, Role::kRows) && (flow != Flow::kInput || !call_.Quantizes());
    const bool reread = flow == Flow::kInput && call_.UsesResidents();
    operands_.push_back(
        {field.tensor, flow, field.role, HomeOf(field), fetched, single_pass, reread});
    fields_.push_back(&field);
  }

  // Points every tensor at its place.
  absl::Status Reserve() {
    const Placement placement =
        PlaceOperands({operands_.data(), operands_.size()}, lane_.shares_host_memory_);
    if (placement.pinned_bytes > kSmallTensorsBytes) return TooManyTensors();
    if (placement.device_bytes > kDeviceBytes) {
      MOED_ASSIGN_OR_RETURN(borrowed_, lane_.pools_.device.Acquire(placement.device_bytes));
    }
    std::byte* const device = borrowed_ != nullptr ? borrowed_.get() : lane_.device_block_.get();
    for (size_t i = 0; i < operands_.size(); ++i) {
      const Operand& operand = operands_[i];
      operand.tensor->data = operand.place == Place::kInBuffer ? fields_[i]->buffer.data
                             : operand.place == Place::kMapped ? PinnedCopy(operand)
                                                               : device + operand.device_offset;
    }
    return absl::OkStatus();
  }

  absl::Status BringIn(const Operand& operand, const Field& field) {
    auto* const place = operand.tensor->as<std::byte>();
    const bool in_message = operand.home == Home::kMessage;
    if (operand.place == Place::kCopied) {
      return in_message ? transfers_.Upload(field.source, place)
                        : stream_.Copy(place, field.buffer.data, operand.tensor->bytes());
    }
    std::byte* const source = in_message ? HostCopy(operand) : field.buffer.data;
    if (in_message) Gather(field.source, source);
    if (operand.place == Place::kMoved) AddMove(work_.before, place, source, operand);
    return absl::OkStatus();
  }

  void PlanWayOut(const Operand& operand, const Field& field) {
    auto* const place = operand.tensor->as<std::byte>();
    if (Has(operand.role, Role::kAddedTo)) AddMove(work_.before, place, nullptr, operand);
    if (operand.place != Place::kMoved) return;
    if (operand.home != Home::kMessage) {
      AddMove(work_.after, field.buffer.data, place, operand, Has(operand.role, Role::kAddedTo));
    }
    if (operand.has_pinned_copy) AddMove(work_.after, PinnedCopy(operand), place, operand);
  }

  static void AddMove(Moves& moves, std::byte* to, const std::byte* from, const Operand& operand,
                      bool adds = false) {
    const auto bytes = static_cast<size_t>(operand.tensor->bytes());
    if (bytes > 0) moves.push_back({to, from, bytes, adds});
  }

  absl::Status Compute() {
    if (std::max(work_.before.size(), work_.after.size()) > kMaxMoves) return TooManyTensors();
    MOED_RETURN_IF_ERROR(lane_.graphs_.Launch(call_, workspace_, work_));
    MOED_RETURN_IF_ERROR(stream_.Wait());
    return FaultStatus(stream_.status_word());
  }

  void Trim() {
    const auto found = std::ranges::find_if(
        operands_, [](const Operand& operand) { return Has(operand.role, Role::kRowCount); });
    if (found == operands_.end()) return;
    int32_t rows = 0;
    std::memcpy(&rows, HostCopy(*found), sizeof(rows));
    call_.Trim(rows);
  }

  absl::Status TakeOut() {
    bool copying = false;
    for (size_t i = 0; i < fields_.size(); ++i) {
      const Operand& operand = operands_[i];
      const Field& field = *fields_[i];
      const auto size = static_cast<size_t>(operand.tensor->bytes());
      if (operand.flow == Flow::kInput || size == 0) continue;
      if (operand.place != Place::kCopied) {
        if (field.sink != nullptr) transfers_.Append({HostCopy(operand), size}, *field.sink);
        continue;
      }
      const auto* place = operand.tensor->as<const std::byte>();
      MOED_RETURN_IF_ERROR(operand.home == Home::kMessage
                               ? transfers_.Download({place, size}, *field.sink)
                               : stream_.Copy(field.buffer.data, place, size));
      copying = true;
    }
    return copying ? stream_.Wait() : absl::OkStatus();
  }

  std::byte* PinnedCopy(const Operand& operand) const {
    return lane_.pinned_block_.get() + operand.pinned_offset;
  }

  // Of a tensor that has a pinned copy, or of any where the device shares the host's memory.
  std::byte* HostCopy(const Operand& operand) const {
    return operand.has_pinned_copy ? PinnedCopy(operand) : operand.tensor->as<std::byte>();
  }

  static absl::Status TooManyTensors() {
    return absl::InternalError("the op has more tensors than a lane has room for");
  }

  Lane& lane_;
  Stream& stream_;
  OpCall& call_;
  Transfers transfers_;

  Tensor workspace_;
  absl::InlinedVector<Operand, internal::kMaxOutputs> operands_;     // the workspace is last
  absl::InlinedVector<const Field*, internal::kMaxOutputs> fields_;  // of the others
  Pool::Block borrowed_;
  Work work_;
};

absl::StatusOr<std::unique_ptr<Lane>> Lane::Create(Device& device, Pools pools, size_t max_graphs) {
  MOED_ASSIGN_OR_RETURN(Pool::Block device_block, pools.device.Acquire(kDeviceBytes));
  Pool::Block pinned_block;
  if (!device.info().shares_host_memory) {
    MOED_ASSIGN_OR_RETURN(pinned_block, pools.pinned.Acquire(kPinnedBytes));
  }
  MOED_ASSIGN_OR_RETURN(std::unique_ptr<Stream> stream, device.NewStream());
  return std::unique_ptr<Lane>(new Lane(device.info(), pools, std::move(device_block),
                                        std::move(pinned_block), std::move(stream), max_graphs));
}

Lane::Lane(const DeviceInfo& info, Pools pools, Pool::Block device_block, Pool::Block pinned_block,
           std::unique_ptr<Stream> stream, size_t max_graphs)
    : shares_host_memory_(info.shares_host_memory),
      pools_(pools),
      device_block_(std::move(device_block)),
      pinned_block_(std::move(pinned_block)),
      stream_(std::move(stream)),
      graphs_(*stream_, info.has_graphs ? max_graphs : 0) {}

absl::Status Lane::Run(OpCall& call, AcceptOutputs accept_outputs, StageClock& clock) {
  Execution execution(*this, call);
  return RunAndSettle([&] { return execution.Run(accept_outputs, clock); });
}

absl::Status Lane::Read(BufferSpan from, Bytes& to) {
  return RunAndSettle([&] {
    if (from.on_host) {
      NewTransfers().Append({from.data, from.size}, to);
      return absl::OkStatus();
    }
    MOED_RETURN_IF_ERROR(NewTransfers().Download({from.data, from.size}, to));
    return stream_->Wait();
  });
}

absl::Status Lane::Write(const Pieces& from, BufferSpan to) {
  return RunAndSettle([&] {
    if (to.on_host) {
      Gather(from, to.data);
      return absl::OkStatus();
    }
    MOED_RETURN_IF_ERROR(NewTransfers().Upload(from, to.data));
    return stream_->Wait();
  });
}

absl::Status Lane::Settle(const absl::Status& status) {
  if (status.ok()) return status;
  const absl::Status idle = stream_->Wait();
  if (!idle.ok()) {
    return absl::UnavailableError(absl::StrCat("the device is lost: ", idle.message()));
  }
  // The library reports UNAVAILABLE for both a refused launch and a lost GPU. The wait above shows
  // that this GPU still works.
  return absl::IsUnavailable(status) ? absl::InternalError(status.message()) : status;
}

Transfers Lane::NewTransfers() {
  std::byte* const pinned = pinned_block_.get();
  return {*stream_, pinned == nullptr ? nullptr : pinned + kSmallTensorsBytes, pools_.chunks};
}

absl::Status Lane::RunAndSettle(absl::FunctionRef<absl::Status()> steps) {
  try {
    return Settle(steps());
  } catch (const std::bad_alloc&) {
    return Settle(HostIsFull());
  } catch (const internal::Interrupted&) {
    return Settle(absl::CancelledError("the call ended while it ran"));
  }
}

}  // namespace moed::server
