// The arithmetic of a Forward on a layer that is split among shards: who gets which choices, and
// how the answers add up. It makes no calls.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "absl/status/status.h"
#include "moed/client/cpp/call_options.h"
#include "moed/client/cpp/transport/layer_map.h"
#include "moed/v1/forward.pb.h"

namespace moed::pool {

// The call to one shard.
struct Leg {
  const transport::LayerPart& part;
  v1::ForwardRequest request;
  CallOptions options;  // only `inputs` and `outputs`
  v1::ForwardResponse response;
  absl::Status status;

  std::vector<int> tokens;    // those that have work on this shard
  std::vector<float> answer;  // receives a large `x`
};

// Whether the call asks for the experts' answer, and not for the gate's choices alone.
bool WantsAnswer(const v1::ForwardRequest& request, const CallOptions& options);

// Which of an expert's copies takes a token. It depends on that token's ids alone, so that copies
// share the work of single tokens, and bits depend neither on the batch nor on the time. The Python
// client has the same function.
size_t CopyFor(std::span<const int64_t> token_ids, int64_t expert, size_t copies);

class SplitCall {
 public:
  // False for a call that gives the shards no work, or that is malformed. Any one server answers
  // those, or says what is wrong.
  static bool Applies(const transport::LayerMap& map, const v1::ForwardRequest& request,
                      const CallOptions& options);

  // The request, the options and their memory must outlive this.
  SplitCall(transport::SharedMap map, const v1::ForwardRequest& request,
            const CallOptions& options);

  // The steps, in order. The gate is null where the caller has given the choices.
  Leg* gate() { return gate_.get(); }
  absl::Status Divide();
  std::vector<Leg>& legs() { return legs_; }
  absl::Status Sum(v1::ForwardResponse& response);

 private:
  Leg NewLeg(const transport::LayerPart& part) const;
  void AddLeg(int position, std::span<const int64_t> ids, std::span<const int> owners);
  absl::Status Deliver(const std::string& name, v1::Tensor& tensor) const;

  transport::SharedMap map_;
  const v1::ForwardRequest& request_;
  const CallOptions& options_;
  const int tokens_;
  std::unique_ptr<Leg> gate_;
  std::vector<Leg> legs_;
};

}  // namespace moed::pool
