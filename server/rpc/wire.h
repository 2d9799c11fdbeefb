// Protobuf's wire format, around the `data` fields, whose bytes protobuf would copy.
#pragma once

#include <cstdint>
#include <string>

#include "absl/status/status.h"
#include "google/protobuf/message.h"
#include "moed/server/runtime/base/quota.h"
#include "moed/server/runtime/memory/bytes.h"

namespace moed::server {

// Messages up to this size do not count against the host's memory, so that small calls,
// DeleteBuffer among them, still work when others have used it up.
constexpr size_t kUnchargedBytes = 4 << 10;

// A request as it was received.
class Incoming {
 public:
  explicit Incoming(const Pieces& pieces) : pieces_(pieces) {}

  // Parses as protobuf would, except that each `data` that is not empty holds only a reference to
  // its bytes. The request and its parsed fields are charged to `memory`.
  absl::Status Parse(google::protobuf::Message& message, Quota& memory);
  // Whether the message is complete, which it may be even where Parse refused it.
  bool parsed() const { return parsed_; }
  // The first field, if it has this number, or 0. For a request that could not be parsed.
  uint64_t LeadingVarint(int number) const;
  // The bytes of a parsed message's `data`.
  Pieces Data(const std::string& reference) const;

 private:
  const Pieces& pieces_;
  Quota::Share charge_;
  bool parsed_ = false;
};

void AppendVarintField(int number, uint64_t value, Bytes& to);
// A field of bytes, or of the message that they encode.
void AppendField(int number, Bytes content, Bytes& to);
Bytes Serialize(const google::protobuf::Message& message);

}  // namespace moed::server
