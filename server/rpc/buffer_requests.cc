#include "moed/server/rpc/buffer_requests.h"

#include <utility>

#include "absl/strings/str_cat.h"
#include "moed/kernels/core/status_macros.h"

namespace moed::server {
namespace {

Buffers::Lease LeaseOf(const auto& request) {
  return request.has_lease_seconds() ? Buffers::Lease(request.lease_seconds()) : std::nullopt;
}

absl::StatusOr<Region> ReadRegion(const v1::Region& region) {
  if (region.has_shared_memory()) {
    const v1::SharedMemory& shared = region.shared_memory();
    return SharedMemoryRegion{shared.name(), shared.offset(), shared.size()};
  }
  if (!region.has_cuda_ipc()) {
    return absl::InvalidArgumentError("region: has neither shared_memory nor cuda_ipc");
  }
  const v1::CudaIpcMemory& ipc = region.cuda_ipc();
  return CudaIpcRegion{ipc.ipc_handle(), ipc.offset(), ipc.size(), ipc.device_uuid()};
}

void WriteRegion(const SharedMemoryRegion& from, v1::Region& to) {
  to.mutable_shared_memory()->set_name(from.name);
  to.mutable_shared_memory()->set_offset(from.offset);
  to.mutable_shared_memory()->set_size(from.size);
}

void WriteRegion(const CudaIpcRegion& from, v1::Region& to) {
  to.mutable_cuda_ipc()->set_ipc_handle(from.ipc_handle);
  to.mutable_cuda_ipc()->set_offset(from.offset);
  to.mutable_cuda_ipc()->set_size(from.size);
  to.mutable_cuda_ipc()->set_device_uuid(from.device_uuid);
}

absl::Status RespondWith(const absl::StatusOr<Handle>& handle, auto response, Serving& serving) {
  if (absl::IsInternal(handle.status()))
    return serving.runtime().Diagnose(serving.job(), handle.status());
  MOED_RETURN_IF_ERROR(handle.status());
  if (serving.caller().abandoned()) {
    // Nobody would learn the handle, so it would hold its memory for the whole lease.
    serving.runtime().buffers().Delete(handle->name).IgnoreError();
    return absl::CancelledError("the client has left");
  }
  v1::Buffer& buffer = *response.mutable_buffer();
  buffer.set_handle(handle->name);
  buffer.set_size(handle->size);
  buffer.set_lease_seconds(handle->lease_seconds);
  buffer.set_server_id(serving.runtime().id());
  serving.response() = Serialize(response);
  return absl::OkStatus();
}

}  // namespace

absl::Status Serve(const v1::CreateBufferRequest& request, Serving& serving) {
  return RespondWith(serving.runtime().CreateBuffer(request.size(), LeaseOf(request)),
                     v1::CreateBufferResponse(), serving);
}

absl::Status Serve(const v1::ReadBufferRequest& request, Serving& serving) {
  MOED_ASSIGN_OR_RETURN(const BufferSpan span, serving.Open(request.slice(), {.name = "slice"}));
  if (span.size > 0) {
    MOED_RETURN_IF_ERROR(serving.AdmitResponse("slice", span.size));
    Bytes data;
    MOED_RETURN_IF_ERROR(serving.runtime().Read(serving.job(), span, data));
    AppendField(v1::ReadBufferResponse::kDataFieldNumber, std::move(data), serving.response());
  }
  if (request.timed()) serving.AppendTiming(v1::ReadBufferResponse::kTimingFieldNumber);
  return serving.CheckBuffers();
}

absl::Status Serve(const v1::WriteBufferRequest& request, Serving& serving) {
  const Pieces data = serving.request().Data(request.data());
  const Serving::SliceUse use{
      .name = "slice", .access = Serving::Access::kWrite, .bytes = TotalSize(data)};
  MOED_ASSIGN_OR_RETURN(const BufferSpan span, serving.Open(request.slice(), use));
  if (span.size > 0) MOED_RETURN_IF_ERROR(serving.runtime().Write(serving.job(), data, span));
  if (request.timed()) serving.AppendTiming(v1::WriteBufferResponse::kTimingFieldNumber);
  return serving.CheckBuffers();
}

absl::Status Serve(const v1::ExportBufferRequest& request, Serving& serving) {
  MOED_RETURN_IF_ERROR(serving.caller().region_user().status());
  const absl::StatusOr<Buffers::Exported> exported =
      serving.runtime().buffers().Export(request.handle(), LeaseOf(request));
  v1::ExportBufferResponse response;
  if (!exported.ok()) return RespondWith(exported.status(), response, serving);
  std::visit([&](const auto& region) { WriteRegion(region, *response.mutable_region()); },
             exported->region);
  return RespondWith(exported->handle, response, serving);
}

absl::Status Serve(const v1::ImportBufferRequest& request, Serving& serving) {
  MOED_ASSIGN_OR_RETURN(const uid_t user, serving.caller().region_user());
  MOED_ASSIGN_OR_RETURN(const Region region, ReadRegion(request.region()));
  const absl::StatusOr<Handle> handle =
      serving.runtime().buffers().Import(region, user, request.read_only(), LeaseOf(request));
  // CUDA refuses a region in the same way whether the region is bad or the GPU is lost.
  if (!handle.ok()) return serving.runtime().Diagnose(serving.job(), handle.status());
  return RespondWith(handle, v1::ImportBufferResponse(), serving);
}

absl::Status Serve(const v1::DeleteBufferRequest& request, Serving& serving) {
  return serving.runtime().buffers().Delete(request.handle());
}

}  // namespace moed::server
