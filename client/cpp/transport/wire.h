// Protobuf's wire format, written and read around tensors that stay in the caller's memory.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>

#include "absl/status/statusor.h"
#include "grpcpp/support/byte_buffer.h"
#include "moed/client/cpp/transport/messages.h"

namespace moed::transport {

// Below this size, copying a tensor is cheaper than borrowing its memory.
constexpr size_t kMinBorrowedBytes = 64 << 10;

// A field, either a tensor or `bytes`, that is sent besides a message's own.
struct Attachment {
  const FieldDescriptor* field;
  v1::Tensor description;  // a tensor's shape and dtype
  std::span<const std::byte> bytes;
};

// Memory that receives the elements of a tensor, or a `bytes` field, in the message's stead.
struct Destination {
  const FieldDescriptor* field;
  std::span<std::byte> bytes;
};

// The ExchangeRequest or ExchangeResponse around a message.
struct Envelope {
  int field = 0;
  uint64_t id = 0;
};

// The result points into the attachments, which gRPC reads until its send has completed.
absl::StatusOr<grpc::ByteBuffer> Encode(const Message& message,
                                        std::span<const Attachment> attachments = {},
                                        std::optional<Envelope> envelope = std::nullopt);

// An envelope that holds an error gives that error.
absl::Status Decode(grpc::ByteBuffer& buffer, Message& message,
                    std::span<const Destination> destinations = {},
                    std::optional<Envelope> envelope = std::nullopt);

}  // namespace moed::transport
