// A lane puts all of a call's tensors in one allocation, inside which ASan would see no overrun.
// This takes the place of the server's PlaceOperands, and leaves poisoned gaps between them.

#include <sanitizer/asan_interface.h>

#include "moed/server/runtime/lanes/placement.h"
#include "moed/tests/fuzz/watched_device.h"

namespace moed::server {

// The server's own, which CMakeLists.txt renames.
Placement PlaceWithoutGaps(std::span<Operand> operands, bool shares_host_memory);

Placement PlaceOperands(std::span<Operand> operands, bool shares_host_memory) {
  constexpr size_t kGap = 4 << 10;
  Placement placement = PlaceWithoutGaps(operands, shares_host_memory);
  placement.device_bytes += (operands.size() + 1) * kGap;
  const std::span<std::byte> block = fuzz::LaneBlock();
  if (placement.device_bytes > block.size()) return placement;

  __asan_poison_memory_region(block.data(), placement.device_bytes);
  size_t gaps = 0;
  for (Operand& operand : operands) {
    if (operand.place == Place::kInBuffer) continue;
    operand.device_offset += ++gaps * kGap;
    __asan_unpoison_memory_region(block.data() + operand.device_offset, operand.tensor->bytes());
  }
  return placement;
}

}  // namespace moed::server
