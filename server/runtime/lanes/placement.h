// Decides where each tensor of a call lives while its kernels run. It touches no memory.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "moed/kernels/core/role.h"
#include "moed/kernels/core/tensor.h"

namespace moed::server {

// Kernels read a call's inputs from host memory if they total no more than this, which saves the
// kernel that would move them.
constexpr size_t kMappedCallBytes = 32 << 10;
// Kernels move a message's tensors up to these sizes, and the copy engine larger ones.
constexpr size_t kMovedInputBytes = 256 << 10;
constexpr size_t kMovedOutputBytes = 64 << 10;
// The same limit for a client's shared memory. It is higher because the host makes no copy there
// that the copy engine could overlap.
constexpr size_t kSharedKernelBytes = 4 << 20;

enum class Flow : uint8_t { kInput, kOutput, kScratch };

// Where the caller has a tensor, or wants it.
enum class Home : uint8_t {
  kMessage,
  kDeviceBuffer,
  kHostBuffer,  // pinned
};

enum class Place : uint8_t {
  kInBuffer,  // kernels use the caller's buffer
  kMapped,    // an input in the pinned block, where kernels reach it
  // The others are in the device block.
  kLocal,   // the host uses it there, if at all
  kMoved,   // the call's work moves it from or to its buffer or the pinned block
  kCopied,  // the copy engine does, before or after the work
};

struct Operand {
  Tensor* tensor = nullptr;
  Flow flow = Flow::kInput;
  Role role = Role::kChecked;
  Home home = Home::kMessage;
  bool fetched = false;      // an output that the host will read
  bool single_pass = false;  // whole rows that kernels read or write once
  bool reread = false;       // an input that kernels read many times, as a GEMM does

  // Set by PlaceOperands.
  Place place = Place::kLocal;
  bool has_pinned_copy = false;
  size_t device_offset = 0;
  size_t pinned_offset = 0;
};

struct Placement {
  size_t device_bytes = 0;
  size_t pinned_bytes = 0;
};

Placement PlaceOperands(std::span<Operand> operands, bool shares_host_memory);

}  // namespace moed::server
