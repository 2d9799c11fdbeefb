#include "moed/server/runtime/lanes/placement.h"

#include <algorithm>

#include "moed/server/runtime/devices/device.h"

namespace moed::server {
namespace {

size_t SizeInBytes(const Operand& operand) { return operand.tensor->bytes(); }

// Only tensors of values may stay in memory that a client can change during the call. Any other
// tensor, even one that an earlier stage wrote, could pass a check with one value and then be used
// as an address with another.
bool HoldsOnlyValues(const Operand& operand) { return Has(operand.role, Role::kValues); }

bool MapsInputs(std::span<const Operand> operands) {
  size_t total = 0;
  for (const Operand& operand : operands) {
    if (operand.flow != Flow::kInput) continue;
    // Indices and reread inputs are not mapped, because every warp would read them across PCIe.
    if (!HoldsOnlyValues(operand) || operand.reread) return false;
    if (operand.home != Home::kDeviceBuffer) total += SizeInBytes(operand);
  }
  return total <= kMappedCallBytes;
}

Place PlaceNearby(const Operand& operand) {
  if (operand.home == Home::kMessage) return Place::kLocal;
  return HoldsOnlyValues(operand) ? Place::kInBuffer : Place::kMoved;
}

Place PlaceHostInput(const Operand& operand, bool mapped) {
  if (mapped) return operand.home == Home::kMessage ? Place::kMapped : Place::kInBuffer;
  const bool in_message = operand.home == Home::kMessage;
  if (SizeInBytes(operand) <= (in_message ? kMovedInputBytes : kSharedKernelBytes)) {
    return Place::kMoved;
  }
  // Rows that are read once stay in the client's memory, so the kernel overlaps their transfer
  // instead of waiting for a copy.
  return !in_message && operand.single_pass ? Place::kInBuffer : Place::kCopied;
}

Place PlaceHostOutput(const Operand& operand) {
  if (operand.home == Home::kMessage) {
    if (!operand.fetched) return Place::kLocal;
    return SizeInBytes(operand) <= kMovedOutputBytes ? Place::kMoved : Place::kCopied;
  }
  if (!HoldsOnlyValues(operand)) return Place::kMoved;
  // Values are never moved as a whole, because their unused rows are unwritten and would show the
  // client an earlier call's data.
  return operand.single_pass || SizeInBytes(operand) <= kSharedKernelBytes ? Place::kInBuffer
                                                                           : Place::kCopied;
}

// Even an empty tensor takes room, so that every address lies inside its block.
size_t TakeRoom(const Operand& operand, size_t& end) {
  const size_t offset = end;
  end += RoundUp(std::max<size_t>(SizeInBytes(operand), 1), kMemoryAlignment);
  return offset;
}

}  // namespace

Placement PlaceOperands(std::span<Operand> operands, bool shares_host_memory) {
  const bool mapped = !shares_host_memory && MapsInputs(operands);
  Placement placement;
  for (Operand& operand : operands) {
    if (shares_host_memory || operand.home == Home::kDeviceBuffer) {
      operand.place = PlaceNearby(operand);
    } else {
      operand.place =
          operand.flow == Flow::kInput ? PlaceHostInput(operand, mapped) : PlaceHostOutput(operand);
    }
    const bool for_host = operand.home == Home::kMessage || operand.fetched;
    operand.has_pinned_copy = operand.place == Place::kMapped ||
                              (operand.place == Place::kMoved && for_host && !shares_host_memory);
    if (operand.has_pinned_copy) operand.pinned_offset = TakeRoom(operand, placement.pinned_bytes);
    if (operand.place != Place::kInBuffer && operand.place != Place::kMapped) {
      operand.device_offset = TakeRoom(operand, placement.device_bytes);
    }
  }
  return placement;
}

}  // namespace moed::server
