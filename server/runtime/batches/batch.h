// Calls of one layer, run as one. Every tensor of such a call has a row for each token, and a
// token's answer must not depend on the other tokens.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "moed/server/runtime/lanes/lane.h"
#include "moed/server/runtime/lanes/op_call.h"

namespace moed::server {

int64_t TokensOf(OpCall& call);
// Whether the call wants the layer's answer, and not only what its gate chooses.
bool WantsRows(OpCall& call);

class Batch {
 public:
  static constexpr int kMostTokens = 256;
  using RunOnLane = absl::FunctionRef<absl::Status(OpCall&, AcceptOutputs)>;

  // Whether the call is short, and has all its tensors where the host can copy them.
  static bool CanHold(OpCall& call);
  // Whether two calls with equal options and weights differ only in their tokens.
  static bool CanJoin(OpCall& first, OpCall& second);

  // With `padded`, it repeats a token to reach one of a few sizes, so that it needs few graphs. A
  // repeated token takes experts that are read anyway.
  Batch(std::span<OpCall* const> calls, bool padded);

  // Whether its only call runs just as it would without a batch.
  bool IsPlain() const { return calls_.size() == 1 && rows_ == tokens_; }
  absl::Status Run(RunOnLane run);
  // After a successful run, gives each call its rows of the outputs that it wants.
  void Deliver();

 private:
  absl::Status Join();

  const std::span<OpCall* const> calls_;
  int64_t tokens_ = 0;
  int64_t rows_ = 0;  // with the padding
  std::unique_ptr<OpCall> joined_;
  std::vector<Bytes> outputs_;
};

}  // namespace moed::server
