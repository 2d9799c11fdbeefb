#include "moed/server/rpc/serving.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "moed/kernels/core/status_macros.h"

namespace moed::server {
namespace {

// The bytes that the use takes.
absl::StatusOr<uint64_t> CheckBounds(const v1::BufferSlice& slice, const Serving::SliceUse& use,
                                     const Memory& memory) {
  const uint64_t whole = memory.bytes().size();
  const auto invalid = [&](const auto&... parts) {
    return absl::InvalidArgumentError(absl::StrCat(use.Field(), parts...));
  };
  if (slice.offset() > whole) {
    return invalid(".offset: is ", slice.offset(), ", but the buffer has ", whole, " bytes");
  }
  const uint64_t room = slice.has_size() ? slice.size() : whole - slice.offset();
  if (!FitsIn(slice.offset(), room, whole)) {
    return invalid(".size: ", room, " bytes at offset ", slice.offset(),
                   " pass the buffer's end at ", whole);
  }
  if (use.bytes && *use.bytes > room)
    return invalid(": has ", room, " bytes, but ", *use.bytes, " are needed");
  if ((memory.origin().position + slice.offset()) % use.alignment != 0) {
    return invalid(".offset: ", slice.offset(), " does not align the tensor to its ", use.alignment,
                   "-byte elements");
  }
  return use.bytes.value_or(room);
}

float Microseconds(Clock::duration duration) {
  return std::chrono::duration<float, std::micro>(duration).count();
}

}  // namespace

std::string Serving::SliceUse::Field() const {
  return std::string(prefix).append(name).append(suffix);
}

absl::StatusOr<BufferSpan> Serving::Open(const v1::BufferSlice& slice, const SliceUse& use) {
  absl::StatusOr<OpenBuffer> buffer = runtime_.buffers().Open(slice.handle());
  if (!buffer.ok()) {
    return absl::Status(buffer.status().code(),
                        absl::StrCat(use.Field(), ".", buffer.status().message()));
  }
  if (use.access == Access::kWrite && buffer->read_only()) {
    return absl::PermissionDeniedError(use.Field() + ": the region was imported as read_only");
  }
  const Memory& memory = buffer->memory();
  MOED_ASSIGN_OR_RETURN(const uint64_t size, CheckBounds(slice, use, memory));
  Opened opened{*std::move(buffer), use, memory.origin(), slice.offset(), size};
  opened.origin.position += slice.offset();
  MOED_RETURN_IF_ERROR(CheckIntact(opened));
  MOED_RETURN_IF_ERROR(CheckApart(opened));
  MOED_RETURN_IF_ERROR(CheckFresh(opened));
  opened_.push_back(std::move(opened));
  return BufferSpan{memory.bytes().data() + slice.offset(), size, memory.on_host()};
}

absl::Status Serving::CheckBuffers() const {
  for (const Opened& opened : opened_) MOED_RETURN_IF_ERROR(CheckIntact(opened));
  return absl::OkStatus();
}

void Serving::MarkWritten() const {
  for (const Opened& opened : opened_) {
    if (opened.use.access == Access::kWrite) opened.buffer.stale().Remove(opened.range());
  }
}

void Serving::MarkUnwritten(const v1::BufferSlice& slice) const {
  const absl::StatusOr<OpenBuffer> buffer = runtime_.buffers().Open(slice.handle());
  if (!buffer.ok()) return;
  const uint64_t whole = buffer->memory().bytes().size();
  const uint64_t begin = std::min(slice.offset(), whole);
  // If the call failed before the output's size was known, the whole slice counts as unwritten.
  uint64_t size = std::min(slice.has_size() ? slice.size() : whole, whole - begin);
  for (const Opened& opened : opened_) {
    if (opened.use.access == Access::kWrite && &opened.buffer.memory() == &buffer->memory() &&
        opened.offset == begin) {
      size = opened.size;
    }
  }
  buffer->stale().Add(caller_.pipeline, {begin, begin + size});
}

absl::Status Serving::CheckFresh(const Opened& opened) const {
  const Pipeline* const pipeline = caller_.pipeline.get();
  if (pipeline == nullptr || opened.use.access != Access::kRead || opened.size == 0) {
    return absl::OkStatus();
  }
  if (pipeline->lost_track) {
    return absl::FailedPreconditionError(
        opened.use.Field() +
        ": may be stale, since a call on this exchange failed with unknown outputs; open another");
  }
  if (!opened.buffer.stale().Overlaps(*pipeline, opened.range())) return absl::OkStatus();
  return absl::FailedPreconditionError(
      opened.use.Field() +
      ": is stale, since the call on this exchange that should have written it failed");
}

absl::Status Serving::CheckIntact(const Opened& opened) {
  if (opened.buffer.memory().intact()) return absl::OkStatus();
  return absl::FailedPreconditionError(
      opened.use.Field() +
      ": its shared memory has shrunk, or /dev/shm has no room for it; delete the handle");
}

absl::Status Serving::CheckApart(const Opened& opened) const {
  for (const Opened& other : opened_) {
    const bool written = opened.use.access == Access::kWrite || other.use.access == Access::kWrite;
    const uint64_t begin = std::max(opened.origin.position, other.origin.position);
    const uint64_t end =
        std::min(opened.origin.position + opened.size, other.origin.position + other.size);
    if (written && opened.origin.file == other.origin.file && begin < end) {
      return absl::InvalidArgumentError(absl::StrCat(
          opened.use.Field(), ": overlaps ", other.use.Field(), " by ", end - begin, " bytes"));
    }
  }
  return absl::OkStatus();
}

absl::Status Serving::AdmitResponse(std::string_view field, uint64_t bytes) {
  const uint64_t limit = runtime_.limits().max_message_bytes;
  if (bytes + kResponseOverhead <= limit) return ReserveResponse(field, bytes);
  return absl::ResourceExhaustedError(absl::StrCat(std::string(field), ": a response of ", bytes,
                                                   " bytes passes max_message_bytes (", limit,
                                                   ")"));
}

absl::Status Serving::ReserveResponse(std::string_view field, uint64_t bytes) {
  if (bytes <= kUnchargedBytes) return absl::OkStatus();
  MOED_ASSIGN_OR_RETURN(answer_.memory, runtime_.host_bytes().Take(field, bytes));
  return absl::OkStatus();
}

void Serving::AppendTiming(int field_number) {
  StageClock& clock = answer_.clock;
  clock.End(Stage::kEncode);
  v1::Timing timing;
  timing.set_total_us(Microseconds(clock.total()));
  timing.set_queue_us(Microseconds(clock[Stage::kQueue]));
  timing.set_compute_us(Microseconds(clock[Stage::kCompute]));
  AppendField(field_number, Serialize(timing), response());
}

}  // namespace moed::server
