#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "moed/server/rpc/answer.h"
#include "moed/server/rpc/wire.h"
#include "moed/server/runtime/runtime.h"
#include "moed/v1/tensor.pb.h"

namespace moed::server {

class ServedModel;

constexpr uint64_t kResponseOverhead = 128;  // the timing, a fingerprint, an exchange's envelope

// One request while it is served: what its handler works with, and the buffers that it keeps open.
class Serving {
 public:
  enum class Access : uint8_t { kRead, kWrite };

  // How a request uses a slice.
  struct SliceUse {
    // Errors name the slice as prefix + name + suffix, such as "into[" + "y" + "]".
    std::string_view prefix;
    std::string_view name;
    std::string_view suffix;
    Access access = Access::kRead;
    std::optional<uint64_t> bytes;  // by default, the whole slice
    int alignment = 1;

    std::string Field() const;
  };

  Serving(Runtime& runtime, const ServedModel* model, const Caller& caller, const Incoming& request,
          Answer& answer)
      : runtime_(runtime), model_(model), caller_(caller), request_(request), answer_(answer) {}

  Runtime& runtime() const { return runtime_; }
  const ServedModel* model() const { return model_; }  // null for none
  const Caller& caller() const { return caller_; }
  const Incoming& request() const { return request_; }
  Bytes& response() const { return answer_.message; }
  Job job() const { return {caller_.abandoned, answer_.clock}; }

  // Checks the slice against its buffer and against those opened before it.
  absl::StatusOr<BufferSpan> Open(const v1::BufferSlice& slice, const SliceUse& use);
  // Call it after the work. It fails if another process has cut an opened buffer short.
  absl::Status CheckBuffers() const;
  // Call it after a success, so that the slices opened for writing are no longer stale.
  void MarkWritten() const;
  // Call it after a failure on an exchange, for each slice that the request should have written.
  void MarkUnwritten(const v1::BufferSlice& slice) const;

  // Charges a response of that size to the host's memory. The error blames `field`.
  absl::Status ReserveResponse(std::string_view field, uint64_t bytes);
  // ReserveResponse, after checking that the size fits in a message.
  absl::Status AdmitResponse(std::string_view field, uint64_t bytes);
  // Ends the last stage.
  void AppendTiming(int field_number);

 private:
  struct Opened {
    OpenBuffer buffer;
    SliceUse use;
    Memory::Origin origin;
    uint64_t offset;
    uint64_t size;

    StaleRanges::Range range() const { return {offset, offset + size}; }
  };

  static absl::Status CheckIntact(const Opened& opened);
  absl::Status CheckFresh(const Opened& opened) const;
  absl::Status CheckApart(const Opened& opened) const;

  Runtime& runtime_;
  const ServedModel* const model_;
  const Caller& caller_;
  const Incoming& request_;
  Answer& answer_;
  std::vector<Opened> opened_;
};

}  // namespace moed::server
