#include "moed/client/cpp/transport/stripes.h"

#include <algorithm>
#include <atomic>
#include <mutex>
#include <vector>

#include "moed/kernels/core/status_macros.h"
#include "moed/v1/buffers.pb.h"

namespace moed::transport {
namespace {

constexpr size_t kMinPiece = 256 << 10;
constexpr size_t kBestPiece = 2 << 20;  // over loopback, 0.5 and 4 MiB were each 15% slower
constexpr size_t kPage = 4096;

size_t DivideUp(size_t dividend, size_t divisor) { return (dividend + divisor - 1) / divisor; }

// Splits the extents so that each stripe gets about the same number of equal pieces, and all finish
// together.
template <typename Byte>
std::vector<Extent<Byte>> Cut(std::span<const Extent<Byte>> extents, size_t stripes) {
  size_t total = 0;
  for (const Extent<Byte>& extent : extents) total += extent.bytes.size();
  const size_t rounds = std::max<size_t>(DivideUp(total, stripes * kBestPiece), 1);
  const size_t usual = std::max(total / (stripes * rounds), kMinPiece);
  std::vector<Extent<Byte>> pieces;
  for (auto [rest, offset] : extents) {
    const size_t count = std::max<size_t>((rest.size() + usual / 2) / usual, 1);
    const size_t size = DivideUp(rest.size(), count * kPage) * kPage;
    for (; rest.size() > size; rest = rest.subspan(size), offset += size) {
      pieces.push_back({rest.first(size), offset});
    }
    pieces.push_back({rest, offset});
  }
  return pieces;
}

// Each stripe calls move(piece, stripe) on the next piece when it is free. All stop after a
// failure.
template <typename Byte>
absl::Status InPieces(TaskPool& task_pool, const Lease& buffer,
                      std::span<const Extent<Byte>> extents, const auto& move) {
  const size_t stripes = buffer.endpoint().connections();
  const std::vector<Extent<Byte>> pieces = Cut(extents, stripes);
  std::atomic<size_t> next = 0;
  std::mutex mutex;
  absl::Status first_failure;
  task_pool.ForEach(static_cast<int>(std::min(stripes, pieces.size())), [&](int stripe) {
    for (size_t i = next++; i < pieces.size(); i = next++) {
      const absl::Status status = move(pieces[i], stripe);
      if (status.ok()) continue;
      next = pieces.size();
      const std::lock_guard lock(mutex);
      first_failure.Update(status);
    }
  });
  return first_failure;
}

absl::StatusOr<grpc::ByteBuffer> CallOnStripe(Endpoint& endpoint, const Message& request,
                                              std::span<const Attachment> attachments,
                                              const Terms& terms, int stripe) {
  const std::string& path = FindMethod(request)->path;
  MOED_ASSIGN_OR_RETURN(const grpc::ByteBuffer sent, Encode(request, attachments));
  const int connection = stripe < endpoint.connections() ? stripe : 0;
  absl::StatusOr<grpc::ByteBuffer> answer = endpoint.Call(path, sent, terms, connection);
  if (connection == 0 || !absl::IsNotFound(answer.status())) return answer;
  // Behind a load balancer, only the first connection leads to the buffer's server.
  answer = endpoint.Call(path, sent, terms);
  if (answer.ok()) endpoint.UseOneConnection();
  return answer;
}

template <typename Request>
Request RequestFor(const Lease& buffer, const auto& piece) {
  Request request;
  request.mutable_slice()->set_handle(buffer.handle());
  request.mutable_slice()->set_offset(piece.offset);
  request.mutable_slice()->set_size(piece.bytes.size());
  return request;
}

}  // namespace

absl::Status WriteStriped(TaskPool& task_pool, const Lease& buffer, Sources from,
                          const Terms& terms) {
  const FieldDescriptor* data = v1::WriteBufferRequest::descriptor()->FindFieldByName("data");
  return InPieces(task_pool, buffer, from, [&](const Extent<const std::byte>& piece, int stripe) {
    const auto request = RequestFor<v1::WriteBufferRequest>(buffer, piece);
    const Attachment attachment = {.field = data, .bytes = piece.bytes};
    return CallOnStripe(buffer.endpoint(), request, {&attachment, 1}, terms, stripe).status();
  });
}

absl::Status ReadStriped(TaskPool& task_pool, const Lease& buffer, Targets to, const Terms& terms) {
  const FieldDescriptor* data = v1::ReadBufferResponse::descriptor()->FindFieldByName("data");
  return InPieces(task_pool, buffer, to, [&](const Extent<std::byte>& piece, int stripe) {
    const auto request = RequestFor<v1::ReadBufferRequest>(buffer, piece);
    absl::StatusOr<grpc::ByteBuffer> answer =
        CallOnStripe(buffer.endpoint(), request, {}, terms, stripe);
    const Destination destination = {data, piece.bytes};
    v1::ReadBufferResponse response;
    return answer.ok() ? Decode(*answer, response, {&destination, 1}) : answer.status();
  });
}

void WriteMapped(TaskPool& task_pool, const Lease& buffer, Sources from) {
  InPieces(task_pool, buffer, from, [&](const Extent<const std::byte>& piece, int /*stripe*/) {
    std::copy_n(piece.bytes.data(), piece.bytes.size(), buffer.mapping().data.get() + piece.offset);
    return absl::OkStatus();
  }).IgnoreError();
}

void ReadMapped(TaskPool& task_pool, const Lease& buffer, Targets to) {
  InPieces(task_pool, buffer, to, [&](const Extent<std::byte>& piece, int /*stripe*/) {
    std::copy_n(buffer.mapping().data.get() + piece.offset, piece.bytes.size(), piece.bytes.data());
    return absl::OkStatus();
  }).IgnoreError();
}

}  // namespace moed::transport
