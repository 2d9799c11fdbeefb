#include "moed/client/cpp/buffer.h"

#include <tuple>
#include <utility>

#include "absl/strings/str_cat.h"
#include "moed/client/cpp/client.h"
#include "moed/client/cpp/tensors.h"
#include "moed/client/cpp/transport/cuda_driver.h"
#include "moed/client/cpp/transport/forks.h"
#include "moed/client/cpp/transport/servers.h"
#include "moed/client/cpp/transport/stripes.h"
#include "moed/kernels/core/status_macros.h"

namespace moed {

using transport::Lease;
using transport::Server;
using transport::Terms;
using LeaseResult = absl::StatusOr<std::unique_ptr<Lease>>;

class Buffer::State {
 public:
  // Takes a lease from the server that suits `request`.
  static absl::StatusOr<Buffer> Make(
      const std::shared_ptr<transport::Servers>& servers, const google::protobuf::Message& request,
      const BufferOptions& options,
      absl::FunctionRef<LeaseResult(transport::Endpoint&, const Terms&)> take) {
    const Terms terms = servers->TermsFor(options.call);
    Buffer buffer;
    MOED_RETURN_IF_ERROR(
        servers->Try(request, transport::Choice::kHome, terms, [&](Server& server) {
          MOED_ASSIGN_OR_RETURN(std::unique_ptr<Lease> lease, take(server.endpoint, terms));
          buffer = Buffer(std::make_unique<State>(servers, server, std::move(lease)));
          return absl::OkStatus();
        }));
    return buffer;
  }

  State(std::shared_ptr<transport::Servers> servers, Server& holder, std::unique_ptr<Lease> lease)
      : servers_(std::move(servers)), lease_(std::move(lease)) {
    servers_->Remember(lease_->handle(), holder);
  }
  ~State() {
    if (transport::IsForkedChild()) {
      std::ignore = lease_.release();  // the parent's
    } else {
      servers_->Forget(lease_->handle());
    }
  }

  const Lease& lease() const { return *lease_; }

  // `Request` only tells whether the copy may be repeated.
  template <typename Request, typename Byte, typename Copier>
  absl::Status Copy(std::span<Byte> bytes, size_t offset, const CallOptions& options,
                    Copier copy) const {
    // Checked here, or the pieces that fit would be copied.
    if (offset > lease_->size() || bytes.size() > lease_->size() - offset) {
      return absl::InvalidArgumentError(absl::StrCat("offset: ", bytes.size(), " bytes at ", offset,
                                                     " pass the buffer's ", lease_->size()));
    }
    Request request;
    request.mutable_slice()->set_handle(lease_->handle());
    const Terms terms = servers_->TermsFor(options);
    return servers_->Try(request, transport::Choice::kHome, terms, [&](Server& /*holder*/) {
      const transport::Extent<Byte> extent = {bytes, offset};
      return copy(servers_->task_pool(), *lease_, {&extent, 1}, terms);
    });
  }

 private:
  std::shared_ptr<transport::Servers> servers_;
  std::unique_ptr<Lease> lease_;
};

Buffer::Buffer() = default;
Buffer::Buffer(std::unique_ptr<State> state) : state_(std::move(state)) {}
Buffer::Buffer(Buffer&& other) noexcept = default;
Buffer& Buffer::operator=(Buffer&& other) noexcept = default;
Buffer::~Buffer() = default;

const std::string& Buffer::handle() const { return state_->lease().handle(); }
size_t Buffer::size() const { return state_->lease().size(); }
std::byte* Buffer::data() const { return state_->lease().mapping().data.get(); }
std::optional<int> Buffer::cuda_device() const { return state_->lease().mapping().cuda_device; }

v1::BufferSlice Buffer::Slice(size_t offset, std::optional<size_t> size) const {
  v1::BufferSlice slice;
  slice.set_handle(handle());
  slice.set_offset(offset);
  if (size.has_value()) slice.set_size(*size);
  return slice;
}

v1::Tensor Buffer::Tensor(v1::Dtype dtype, absl::Span<const int> shape, size_t offset) const {
  v1::Tensor tensor = EmptyTensor(dtype, shape);
  *tensor.mutable_buffer() = Slice(offset);
  return tensor;
}

absl::Status Buffer::Write(std::span<const std::byte> bytes, size_t offset,
                           const CallOptions& options) const {
  return state_->Copy<v1::WriteBufferRequest>(bytes, offset, options, transport::WriteStriped);
}

absl::Status Buffer::Read(std::span<std::byte> bytes, size_t offset,
                          const CallOptions& options) const {
  return state_->Copy<v1::ReadBufferRequest>(bytes, offset, options, transport::ReadStriped);
}

absl::StatusOr<Buffer> Client::CreateBuffer(size_t size, const BufferOptions& options) const {
  return Buffer::State::Make(servers_, v1::CreateBufferRequest(), options,
                             [&](transport::Endpoint& endpoint, const Terms& terms) {
                               return Lease::Create(endpoint, size, options, terms);
                             });
}

absl::StatusOr<Buffer> Client::MapBuffer(const std::string& handle,
                                         const BufferOptions& options) const {
  v1::ExportBufferRequest request;
  request.set_handle(handle);
  return Buffer::State::Make(servers_, request, options,
                             [&](transport::Endpoint& endpoint, const Terms& terms) {
                               return Lease::Map(endpoint, handle, options, terms);
                             });
}

absl::StatusOr<Buffer> Client::CreateSharedBuffer(size_t size, const BufferOptions& options) const {
  return Buffer::State::Make(servers_, v1::ImportBufferRequest(), options,
                             [&](transport::Endpoint& endpoint, const Terms& terms) {
                               return Lease::CreateShared(endpoint, size, options, terms);
                             });
}

absl::StatusOr<Buffer> Client::ImportSharedMemory(const std::string& name, size_t size,
                                                  size_t offset,
                                                  const BufferOptions& options) const {
  v1::Region region;
  region.mutable_shared_memory()->set_name(name);
  region.mutable_shared_memory()->set_offset(offset);
  region.mutable_shared_memory()->set_size(size);
  return Buffer::State::Make(servers_, v1::ImportBufferRequest(), options,
                             [&](transport::Endpoint& endpoint, const Terms& terms) {
                               return Lease::Import(endpoint, region, {}, options, terms);
                             });
}

absl::StatusOr<Buffer> Client::ImportCudaMemory(void* data, size_t size,
                                                const BufferOptions& options) const {
  MOED_ASSIGN_OR_RETURN(const transport::CudaExport shared,
                        transport::ExportCudaMemory(data, size));
  v1::Region region;
  region.mutable_cuda_ipc()->set_ipc_handle(shared.ipc_handle);
  region.mutable_cuda_ipc()->set_device_uuid(shared.device_uuid);
  region.mutable_cuda_ipc()->set_offset(shared.offset);
  region.mutable_cuda_ipc()->set_size(size);
  const transport::Mapping borrowed = {{static_cast<std::byte*>(data), [](std::byte*) {}},
                                       shared.device};
  return Buffer::State::Make(servers_, v1::ImportBufferRequest(), options,
                             [&](transport::Endpoint& endpoint, const Terms& terms) {
                               return Lease::Import(endpoint, region, borrowed, options, terms);
                             });
}

}  // namespace moed
