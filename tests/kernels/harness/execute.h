// Runs one call the hard way: into garbage, between guard bytes, and in both of the device's modes.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "moed/kernels/kernels.h"
#include "moed/tests/kernels/harness/device.h"
#include "moed/tests/reference/answer.h"
#include "moed/tests/reference/random.h"
#include "moed/tests/reference/reference.h"

namespace moed::test {

using reference::Answer;
using reference::HostTensor;
using reference::Load;
using reference::Random;
using reference::Tensors;

template <class Op>
struct Case {
  typename Op::Options options;
  Tensors in;

  typename Op::Inputs inputs() const { return reference::InputsOf<Op>(in); }
};

enum class Wanted : uint8_t { kAll, kDefault, kRandom };

// What a call's results must not depend on.
struct Staging {
  Wanted wanted = Wanted::kAll;
  bool misaligned = false;  // some tensors start a few elements past an aligned address
  int launches = 1;         // back to back, on the same memory
  bool overlap_previous = true;
  bool overlap_next = false;
  bool status_word = true;
  uint64_t seed = 0;  // for the choice of outputs and offsets
};

Staging RandomStaging(Random& random);

struct Result {
  // Trimmed under UnusedRows::kTrimmed. `expert_load` is what the launches added to garbage.
  Tensors out;
  StatusWord status = 0;

  const HostTensor& operator[](const std::string& name) const { return out.at(name); }
};

// Fails if the op does, if it writes outside its outputs and workspace, or if the modes disagree.
template <class Op>
absl::StatusOr<Result> Execute(Device& device, const Case<Op>& call, const Staging& staging);

// Executes a call and compares it with the reference. A failure describes the whole call.
template <class Op>
absl::Status Verify(Device& device, const Case<Op>& call, const Staging& staging);

}  // namespace moed::test
