#include "moed/client/cpp/transport/wire.h"

#include <algorithm>
#include <limits>
#include <tuple>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/strings/str_cat.h"
#include "google/protobuf/io/coded_stream.h"
#include "google/protobuf/io/zero_copy_stream_impl_lite.h"
#include "google/protobuf/wire_format_lite.h"
#include "grpcpp/support/proto_buffer_reader.h"
#include "moed/kernels/core/status_macros.h"
#include "moed/v1/moe.pb.h"

namespace moed::transport {
namespace {

using google::protobuf::internal::WireFormatLite;
using google::protobuf::io::CodedInputStream;
using google::protobuf::io::CodedOutputStream;

constexpr uint32_t kIdTag = v1::ExchangeRequest::kIdFieldNumber << 3;

constexpr uint32_t SizedTag(int field) {
  return WireFormatLite::MakeTag(field, WireFormatLite::WIRETYPE_LENGTH_DELIMITED);
}

std::string Varints(uint64_t first, uint64_t second) {
  uint8_t bytes[20];
  uint8_t* end = CodedOutputStream::WriteVarint64ToArray(first, bytes);
  return {bytes, CodedOutputStream::WriteVarint64ToArray(second, end)};
}

// All that precedes the attachment's bytes.
std::string Preamble(const Attachment& attachment) {
  const size_t size = attachment.bytes.size();
  std::string tensor;
  if (IsTensor(*attachment.field)) {
    tensor = attachment.description.SerializeAsString() +
             Varints(SizedTag(v1::Tensor::kDataFieldNumber), size);
  }
  return Varints(SizedTag(attachment.field->number()), tensor.size() + size) + tensor;
}

std::string Preamble(const std::optional<Envelope>& envelope, size_t size) {
  if (!envelope.has_value()) return "";
  const std::string op = envelope->field != 0 ? Varints(SizedTag(envelope->field), size) : "";
  return Varints(kIdTag, envelope->id) + op;
}

absl::Status Malformed() { return absl::InternalError("the server's answer is malformed"); }

absl::Status MergeInto(CodedInputStream& in, Message& message) {
  return message.MergeFromCodedStream(&in) ? absl::OkStatus() : Malformed();
}

// Lets `read` consume the content of the field whose tag was just read.
absl::Status ReadSized(CodedInputStream& in, absl::FunctionRef<absl::Status(int size)> read) {
  int size = 0;
  if (!in.ReadVarintSizeAsInt(&size)) return Malformed();
  const CodedInputStream::Limit outer = in.PushLimit(size);
  MOED_RETURN_IF_ERROR(read(size));
  if (in.BytesUntilLimit() != 0) return Malformed();
  in.PopLimit(outer);
  return absl::OkStatus();
}

// Parses a message, but for the bytes of one field.
absl::Status ReadDiverting(CodedInputStream& in, Message& message, int diverted,
                           const Destination& destination) {
  std::string rest;
  {
    google::protobuf::io::StringOutputStream rest_stream(&rest);
    CodedOutputStream out(&rest_stream);
    while (const uint32_t tag = in.ReadTag()) {
      if (tag != SizedTag(diverted)) {
        if (!WireFormatLite::SkipField(&in, tag, &out)) return Malformed();
        continue;
      }
      MOED_RETURN_IF_ERROR(ReadSized(in, [&](int size) {
        if (static_cast<size_t>(size) > destination.bytes.size()) {
          return absl::InvalidArgumentError(
              absl::StrCat(destination.field->name(), ": needs ", size,
                           " bytes, but its memory in `outputs` has ", destination.bytes.size()));
        }
        return in.ReadRaw(destination.bytes.data(), size) ? absl::OkStatus() : Malformed();
      }));
    }
  }
  return message.MergeFromString(rest) ? absl::OkStatus() : Malformed();
}

absl::Status ReadResponse(CodedInputStream& in, Message& message,
                          std::span<const Destination> destinations) {
  if (destinations.empty()) return MergeInto(in, message);
  if (const Destination& only = destinations.front(); !IsTensor(*only.field)) {
    return ReadDiverting(in, message, only.field->number(), only);
  }
  std::string rest;
  google::protobuf::io::StringOutputStream rest_stream(&rest);
  CodedOutputStream out(&rest_stream);
  while (const uint32_t tag = in.ReadTag()) {
    const FieldDescriptor* field =
        message.GetDescriptor()->FindFieldByNumber(WireFormatLite::GetTagFieldNumber(tag));
    if (field == nullptr || field->message_type() == nullptr || tag != SizedTag(field->number())) {
      if (!WireFormatLite::SkipField(&in, tag, &out)) return Malformed();
      continue;
    }
    Message& part = *message.GetReflection()->MutableMessage(&message, field);
    const auto destination = std::ranges::find(destinations, field, &Destination::field);
    MOED_RETURN_IF_ERROR(ReadSized(in, [&](int) {
      if (destination == destinations.end()) return MergeInto(in, part);
      return ReadDiverting(in, part, v1::Tensor::kDataFieldNumber, *destination);
    }));
  }
  out.Trim();
  return message.MergeFromString(rest) ? absl::OkStatus() : Malformed();
}

absl::Status ReadEnvelope(CodedInputStream& in, Message& message,
                          std::span<const Destination> destinations, const Envelope& envelope) {
  uint64_t id = 0;
  bool answered = envelope.field == 0;
  v1::Error error;
  while (const uint32_t tag = in.ReadTag()) {
    if (tag == kIdTag) {
      if (!in.ReadVarint64(&id)) return Malformed();
    } else if (tag == SizedTag(v1::ExchangeResponse::kErrorFieldNumber)) {
      MOED_RETURN_IF_ERROR(ReadSized(in, [&](int) { return MergeInto(in, error); }));
    } else if (tag == SizedTag(envelope.field)) {
      answered = true;
      MOED_RETURN_IF_ERROR(
          ReadSized(in, [&](int) { return ReadResponse(in, message, destinations); }));
    } else if (!WireFormatLite::SkipField(&in, tag)) {
      return Malformed();
    }
  }
  if (error.code() != 0) return {static_cast<absl::StatusCode>(error.code()), error.message()};
  return id == envelope.id && answered ? absl::OkStatus() : Malformed();
}

}  // namespace

absl::StatusOr<grpc::ByteBuffer> Encode(const Message& message,
                                        std::span<const Attachment> attachments,
                                        std::optional<Envelope> envelope) {
  const size_t own_size = message.ByteSizeLong();
  size_t size = own_size;
  std::vector<grpc::Slice> slices(1);
  for (const Attachment& attachment : attachments) {
    const auto bytes = attachment.bytes;
    size += slices.emplace_back(Preamble(attachment)).size() + bytes.size();
    if (bytes.size() >= kMinBorrowedBytes) {
      slices.emplace_back(bytes.data(), bytes.size(), grpc::Slice::STATIC_SLICE);
    } else if (!bytes.empty()) {
      slices.emplace_back(bytes.data(), bytes.size());
    }
  }
  const std::string preamble = Preamble(envelope, size);
  if (preamble.size() + size > std::numeric_limits<int>::max()) {
    return absl::ResourceExhaustedError(
        absl::StrCat("the request has ", size, " bytes, but a message holds less than 2 GiB"));
  }
  slices.front() = grpc::Slice(preamble.size() + own_size);
  auto* const start = const_cast<uint8_t*>(slices.front().begin());
  std::ignore = message.SerializeWithCachedSizesToArray(std::ranges::copy(preamble, start).out);
  return grpc::ByteBuffer(slices.data(), slices.size());
}

absl::Status Decode(grpc::ByteBuffer& buffer, Message& message,
                    std::span<const Destination> destinations, std::optional<Envelope> envelope) {
  message.Clear();
  grpc::ProtoBufferReader reader(&buffer);
  if (!reader.status().ok()) return Malformed();
  CodedInputStream in(&reader);
  return envelope.has_value() ? ReadEnvelope(in, message, destinations, *envelope)
                              : ReadResponse(in, message, destinations);
}

}  // namespace moed::transport
