#include "moed/client/cpp/transport/lease.h"

#include <sys/mman.h>

#include <algorithm>
#include <condition_variable>
#include <mutex>
#include <optional>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/time/time.h"
#include "moed/client/cpp/transport/cuda_driver.h"
#include "moed/kernels/core/status_macros.h"
#include "moed/v1/info.pb.h"

namespace moed::transport {
namespace {

// Renews after a third of the lease, so that the buffer survives one failed renewal.
void RenewLater(Endpoint& endpoint, const std::shared_ptr<const v1::Buffer>& buffer) {
  const absl::Duration interval = std::clamp(absl::Seconds(buffer->lease_seconds()) / 3,
                                             absl::Milliseconds(10), absl::Hours(1));
  endpoint.Later(interval, [&endpoint, weak = std::weak_ptr(buffer)] {
    const std::shared_ptr<const v1::Buffer> alive = weak.lock();
    if (alive == nullptr) return;
    if (absl::IsNotFound(Touch(endpoint, alive->handle(), endpoint.ChoreTerms()))) return;
    RenewLater(endpoint, alive);
  });
}

// Should this fail, the lease runs out.
void DeleteHandle(Endpoint& endpoint, const std::string& handle) {
  v1::DeleteBufferRequest request;
  request.set_handle(handle);
  v1::DeleteBufferResponse response;
  // If the last call to this server timed out, the destructor waits only briefly.
  const absl::Duration timeout =
      endpoint.is_silent() ? absl::Milliseconds(100) : endpoint.options().connect_timeout;
  endpoint.Call(request, response, TermsWithin(timeout)).IgnoreError();
}

// Cancelling the RPC would drop an answer that is on its way, and with it the only copy of the
// handle. So the RPC goes on when its caller gives up, and then deletes what it was given.
template <typename Response, typename Request>
absl::StatusOr<Response> CallOrUndo(Endpoint& endpoint, const Request& request,
                                    const Terms& terms) {
  struct Handover {
    std::mutex mutex;
    std::condition_variable_any answered;
    std::optional<absl::StatusOr<Response>> answer;
    bool abandoned = false;
  };
  const auto handover = std::make_shared<Handover>();
  endpoint.Detach(terms, [&endpoint, request, handover](const Terms& longer) {
    std::unique_lock lock(handover->mutex);
    if (handover->abandoned) return;
    lock.unlock();
    Response response;
    const absl::Status status = endpoint.Call(request, response, longer);
    lock.lock();
    if (!handover->abandoned) {
      handover->answer = status.ok() ? absl::StatusOr<Response>(response) : status;
      handover->answered.notify_one();
    } else if (status.ok()) {
      DeleteHandle(endpoint, response.buffer().handle());
    }
  });
  std::unique_lock lock(handover->mutex);
  auto& answer = handover->answer;
  handover->answered.wait_until(lock, terms.stop, absl::ToChronoTime(terms.deadline),
                                [&] { return answer.has_value(); });
  if (answer.has_value()) return *std::move(answer);
  handover->abandoned = true;
  return terms.stop.stop_requested() ? absl::CancelledError("the call was cancelled")
                                     : endpoint.TimedOut(terms);
}

template <typename Response, typename Request>
absl::StatusOr<Response> AskForHandle(Endpoint& endpoint, Request& request,
                                      const BufferOptions& options, const Terms& terms) {
  if (endpoint.is_balanced()) {
    return absl::FailedPreconditionError(
        endpoint.address() + " stands for any number of servers, but a buffer belongs to one");
  }
  if (options.lease.has_value()) request.set_lease_seconds(absl::ToDoubleSeconds(*options.lease));
  if (terms.stop.stop_requested()) return absl::CancelledError("the call was cancelled");
  return CallOrUndo<Response>(endpoint, request, terms);
}

absl::StatusOr<Mapping> MapRegion(const v1::Region& region) {
  if (region.has_cuda_ipc()) {
    const v1::CudaIpcMemory& memory = region.cuda_ipc();
    return MapCudaMemory(memory.ipc_handle(), memory.device_uuid(), memory.offset());
  }
  const v1::SharedMemory& memory = region.shared_memory();
  return MapSharedMemory(memory.name(), memory.offset(), memory.size());
}

}  // namespace

Lease::Result Lease::Create(Endpoint& endpoint, size_t size, const BufferOptions& options,
                            const Terms& terms) {
  v1::CreateBufferRequest request;
  request.set_size(size);
  MOED_ASSIGN_OR_RETURN(const auto made,
                        AskForHandle<v1::CreateBufferResponse>(endpoint, request, options, terms));
  return std::make_unique<Lease>(endpoint, made.buffer(), Mapping());
}

Lease::Result Lease::CreateShared(Endpoint& endpoint, size_t size, const BufferOptions& options,
                                  const Terms& terms) {
  if (size == 0) return absl::InvalidArgumentError("size: is 0, expected at least 1");
  // The object has a name only until the server has opened it. Asking first keeps that time short,
  // so that a client which is stopped while it waits for a server has nothing to leave behind.
  v1::GetInfoResponse info;
  MOED_RETURN_IF_ERROR(endpoint.Call(v1::GetInfoRequest(), info, terms));
  const std::string name = NewSharedMemoryName();
  const absl::Cleanup unlinker = [&] { shm_unlink(name.c_str()); };
  MOED_ASSIGN_OR_RETURN(Mapping mapping, CreateSharedMemory(name, size));
  v1::Region region;
  region.mutable_shared_memory()->set_name(name);
  region.mutable_shared_memory()->set_size(size);
  return Import(endpoint, region, std::move(mapping), options, terms);
}

Lease::Result Lease::Import(Endpoint& endpoint, const v1::Region& region, Mapping mapping,
                            const BufferOptions& options, const Terms& terms) {
  v1::ImportBufferRequest request;
  *request.mutable_region() = region;
  request.set_read_only(options.read_only);
  MOED_ASSIGN_OR_RETURN(const auto made,
                        AskForHandle<v1::ImportBufferResponse>(endpoint, request, options, terms));
  return std::make_unique<Lease>(endpoint, made.buffer(), std::move(mapping));
}

Lease::Result Lease::Map(Endpoint& endpoint, const std::string& handle,
                         const BufferOptions& options, const Terms& terms) {
  v1::ExportBufferRequest request;
  request.set_handle(handle);
  MOED_ASSIGN_OR_RETURN(const auto exported,
                        AskForHandle<v1::ExportBufferResponse>(endpoint, request, options, terms));
  auto lease = std::make_unique<Lease>(endpoint, exported.buffer(), Mapping());
  MOED_ASSIGN_OR_RETURN(lease->mapping_, MapRegion(exported.region()));
  return lease;
}

Lease::Lease(Endpoint& endpoint, const v1::Buffer& buffer, Mapping mapping)
    : endpoint_(endpoint),
      buffer_(std::make_shared<const v1::Buffer>(buffer)),
      mapping_(std::move(mapping)) {
  RenewLater(endpoint_, buffer_);
}

Lease::~Lease() {
  mapping_ = {};  // first, because CUDA forbids freeing memory that another process has mapped
  DeleteHandle(endpoint_, handle());
}

absl::Status Touch(Endpoint& endpoint, const std::string& handle, const Terms& terms) {
  v1::ReadBufferRequest request;
  request.mutable_slice()->set_handle(handle);
  request.mutable_slice()->set_size(0);
  v1::ReadBufferResponse response;
  return endpoint.Call(request, response, terms);
}

}  // namespace moed::transport
