#include "moed/server/rpc/wire.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <utility>

#include "absl/strings/str_cat.h"
#include "google/protobuf/io/coded_stream.h"
#include "moed/kernels/core/status_macros.h"
#include "moed/v1/moe.pb.h"

namespace moed::server {
namespace {

using google::protobuf::Descriptor;
using google::protobuf::FieldDescriptor;

enum WireType : uint8_t { kVarint = 0, kFixed64 = 1, kDelimited = 2, kFixed32 = 5 };

// Parsing can turn two bytes on the wire into a whole string or map entry, which takes this many
// times as much memory.
constexpr uint64_t kParsedBytesPerByte = 32;

struct DataReference {
  uint32_t offset;
  uint32_t size;
};

class Varint {
 public:
  explicit Varint(uint64_t value)
      : size_(google::protobuf::io::CodedOutputStream::WriteVarint64ToArray(value, bytes_.data()) -
              bytes_.data()) {}
  std::string_view text() const { return {reinterpret_cast<const char*>(bytes_.data()), size_}; }

 private:
  std::array<uint8_t, 10> bytes_;
  size_t size_;
};

uint64_t TagValue(int number, WireType type) { return static_cast<uint64_t>(number) << 3 | type; }
Varint Tag(int number, WireType type) { return Varint(TagValue(number, type)); }

// Reads pieces in order. Its caller stays within their total size.
class Cursor {
 public:
  explicit Cursor(const Pieces& pieces) : next_(pieces.begin()) {}

  size_t position() const { return position_; }

  void Read(size_t bytes, auto&& use) {
    position_ += bytes;
    while (bytes > 0) {
      while (rest_.empty()) rest_ = *next_++;
      const std::string_view part = rest_.substr(0, bytes);
      use(part);
      rest_.remove_prefix(part.size());
      bytes -= part.size();
    }
  }

  void Skip(size_t bytes) {
    Read(bytes, [](std::string_view) {});
  }

  bool ReadVarint(size_t end, uint64_t& value) {
    value = 0;
    for (int shift = 0; shift < 64 && position_ < end; shift += 7) {
      uint64_t byte = 0;
      Read(1, [&](std::string_view part) { byte = static_cast<uint8_t>(part[0]); });
      value |= (byte & 0x7F) << shift;
      if (byte < 0x80) return true;
    }
    return false;
  }

 private:
  Pieces::const_iterator next_;
  std::string_view rest_;
  size_t position_ = 0;
};

// Copies a message, with references in place of its data. Protobuf then parses the copy, so its own
// rules hold for fields that are repeated, unknown or out of order.
class DataRemover {
 public:
  DataRemover(const Pieces& pieces, size_t most) : cursor_(pieces), most_(most) {}

  bool CopyMessage(const Descriptor& type, size_t end) {
    while (cursor_.position() < end) {
      uint64_t tag = 0;
      if (!cursor_.ReadVarint(end, tag) || tag > UINT32_MAX || tag >> 3 == 0) return false;
      copy_.append(Varint(tag).text());
      if (!CopyValue(type, tag, end) || !HasRoom(0)) return false;
    }
    return true;
  }

  const std::string& copy() const { return copy_; }
  size_t needed() const { return needed_; }  // more than the most, if copying stopped for that

 private:
  bool CopyValue(const Descriptor& type, uint32_t tag, size_t end) {
    const uint32_t wire_type = tag & 7;
    if (wire_type == kFixed32) return CopyBytes(4, end);
    if (wire_type == kFixed64) return CopyBytes(8, end);
    uint64_t value = 0;
    if ((wire_type != kVarint && wire_type != kDelimited) || !cursor_.ReadVarint(end, value)) {
      return false;
    }
    if (wire_type == kDelimited && value > 0) {
      if (value > end - cursor_.position()) return false;
      const FieldDescriptor* field = type.FindFieldByNumber(static_cast<int>(tag >> 3));
      if (field != nullptr && IsData(*field)) return ReferToData(value);
      if (field != nullptr && MayHoldData(*field)) return CopyNested(*field->message_type(), value);
    }
    copy_.append(Varint(value).text());
    return wire_type == kVarint || CopyBytes(value, end);
  }

  static bool IsData(const FieldDescriptor& field) {
    return field.type() == FieldDescriptor::TYPE_BYTES && field.name() == "data";
  }

  bool MayHoldData(const FieldDescriptor& field) const {
    return field.message_type() == tensor_ ||
           (field.message_type() != nullptr && field.containing_type() == exchange_);
  }

  bool ReferToData(uint32_t size) {
    const DataReference reference{static_cast<uint32_t>(cursor_.position()), size};
    copy_.append(Varint(sizeof(reference)).text());
    copy_.append(reinterpret_cast<const char*>(&reference), sizeof(reference));
    cursor_.Skip(size);
    return true;
  }

  // A nested message's length is known only after it is copied, so its varint is padded to five
  // bytes.
  bool CopyNested(const Descriptor& type, size_t size) {
    constexpr size_t kLengthBytes = 5;
    const size_t at = copy_.size();
    copy_.append(kLengthBytes, '\0');
    if (!CopyMessage(type, cursor_.position() + size)) return false;
    const size_t length = copy_.size() - at - kLengthBytes;
    for (size_t i = 0; i < kLengthBytes; ++i) {
      copy_[at + i] = static_cast<char>((length >> 7 * i & 0x7F) | (i + 1 < kLengthBytes) << 7);
    }
    return true;
  }

  bool CopyBytes(size_t bytes, size_t end) {
    if (bytes > end - cursor_.position() || !HasRoom(bytes)) return false;
    cursor_.Read(bytes, [&](std::string_view part) { copy_.append(part); });
    return true;
  }

  bool HasRoom(size_t more) {
    needed_ = copy_.size() + more;
    return needed_ <= most_;
  }

  const Descriptor* const tensor_ = v1::Tensor::descriptor();
  const Descriptor* const exchange_ = v1::ExchangeRequest::descriptor();
  Cursor cursor_;
  const size_t most_;
  size_t needed_ = 0;
  std::string copy_;
};

}  // namespace

absl::Status Incoming::Parse(google::protobuf::Message& message, Quota& memory) {
  const size_t size = TotalSize(pieces_);
  DataRemover remover(pieces_, std::max(kUnchargedBytes, memory.limit() / kParsedBytesPerByte));
  const bool copied = remover.CopyMessage(*message.GetDescriptor(), size);
  absl::StatusOr<Quota::Share> charge = Quota::Share();
  if (size > kUnchargedBytes) {
    charge = memory.Take("request", size + remover.needed() * kParsedBytesPerByte);
  }
  // A small request is parsed even when it is refused, so that its exchange can mark its outputs as
  // stale.
  if (charge.ok() || remover.needed() <= kUnchargedBytes) {
    parsed_ = copied && message.ParseFromString(remover.copy());
  }
  MOED_ASSIGN_OR_RETURN(charge_, std::move(charge));
  if (parsed_) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrCat("request: is not a ", message.GetTypeName()));
}

uint64_t Incoming::LeadingVarint(int number) const {
  Cursor cursor(pieces_);
  const size_t end = TotalSize(pieces_);
  uint64_t tag = 0;
  uint64_t value = 0;
  const bool found = cursor.ReadVarint(end, tag) && tag == TagValue(number, kVarint) &&
                     cursor.ReadVarint(end, value);
  return found ? value : 0;
}

Pieces Incoming::Data(const std::string& reference) const {
  Pieces data;
  DataReference where{};
  if (reference.size() != sizeof(where)) return data;
  std::memcpy(&where, reference.data(), sizeof(where));
  Cursor cursor(pieces_);
  cursor.Skip(where.offset);
  cursor.Read(where.size, [&](std::string_view part) { data.push_back(part); });
  return data;
}

void AppendVarintField(int number, uint64_t value, Bytes& to) {
  to.Append(Tag(number, kVarint).text());
  to.Append(Varint(value).text());
}

void AppendField(int number, Bytes content, Bytes& to) {
  to.Append(Tag(number, kDelimited).text());
  to.Append(Varint(content.size()).text());
  to.Append(std::move(content));
}

Bytes Serialize(const google::protobuf::Message& message) {
  return Bytes(message.SerializeAsString());
}

}  // namespace moed::server
