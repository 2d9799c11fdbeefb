#pragma once

#include <functional>
#include <future>
#include <map>
#include <memory>
#include <string>
#include <utility>

#include "absl/status/statusor.h"
#include "moed/client/cpp/buffer.h"
#include "moed/client/cpp/call_options.h"
#include "moed/client/cpp/stream.h"
#include "moed/kernels/op_list.h"
#include "moed/v1/forward.pb.h"
#include "moed/v1/info.pb.h"
#include "moed/v1/ops.pb.h"

namespace moed {
namespace transport {

class Servers;

// Never defined: they only pair the types.
#define MOED_PAIR(Op, ...) v1::Op##Response ResponseOf(const v1::Op##Request&);
MOED_FOR_EACH_SERVED_OP(MOED_PAIR)
#undef MOED_PAIR
v1::GetInfoResponse ResponseOf(const v1::GetInfoRequest&);
v1::GetLoadResponse ResponseOf(const v1::GetLoadRequest&);

}  // namespace transport

inline constexpr char kDefaultServer[] = "127.0.0.1:50051";

template <typename Request>
using ResponseTo = decltype(transport::ResponseOf(std::declval<const Request&>()));

// Calls to one moed server or several, which may be replicas and shards: Forward gives the whole
// layer. Any number of threads may use one client, and copies share
// the connections. An error has the server's own code and message. See docs/cpp-client.md.
class Client {
 public:
  // `address` is HOST:PORT, a socket's path or any other gRPC target, or several of them with
  // commas between. The first call connects.
  explicit Client(const std::string& address = kDefaultServer, const ClientOptions& options = {});

  // A method for each op, such as Forward(const v1::ForwardRequest&, const CallOptions& = {}).
#define MOED_METHOD(Op, ...)                                                   \
  absl::StatusOr<v1::Op##Response> Op(const v1::Op##Request& request,          \
                                      const CallOptions& options = {}) const { \
    return CallFor<v1::Op##Response>(request, options);                        \
  }
  MOED_FOR_EACH_SERVED_OP(MOED_METHOD)
#undef MOED_METHOD

  absl::StatusOr<v1::GetInfoResponse> GetInfo(const CallOptions& options = {}) const {
    return CallFor<v1::GetInfoResponse>(v1::GetInfoRequest(), options);
  }
  // By address, for each server that runs. GetInfo asks only one.
  absl::StatusOr<std::map<std::string, v1::GetInfoResponse>> GetInfoOfEach(
      const CallOptions& options = {}) const;
  // The sum over all servers.
  absl::StatusOr<v1::GetLoadResponse> GetLoad(const v1::GetLoadRequest& request = {},
                                              const CallOptions& options = {}) const {
    return CallFor<v1::GetLoadResponse>(request, options);
  }

  // Calls whichever unary method takes `request` and returns `response`.
  absl::Status Call(const google::protobuf::Message& request, google::protobuf::Message& response,
                    const CallOptions& options = {}) const;

  // Starts a call on one of the client's threads. The memory in `options` must live until the
  // future is ready. Destroying the last of a client's copies, buffers and streams waits for such
  // calls.
  template <typename Request>
  std::future<absl::StatusOr<ResponseTo<Request>>> CallAsync(Request request,
                                                             CallOptions options = {}) const {
    struct Pending {
      Request request;
      ResponseTo<Request> response;
      std::promise<absl::StatusOr<ResponseTo<Request>>> result;
    };
    const auto call = std::make_shared<Pending>();
    call->request = std::move(request);
    auto result = call->result.get_future();
    Start(call->request, call->response, std::move(options), [call](const absl::Status& status) {
      if (status.ok()) {
        call->result.set_value(std::move(call->response));
      } else {
        call->result.set_value(status);
      }
    });
    return result;
  }

  // Zeroed memory on the server's device.
  absl::StatusOr<Buffer> CreateBuffer(size_t size, const BufferOptions& options = {}) const;

  // The next four need a server on this node, reached over a Unix socket or with --allow-regions.

  // Maps a buffer that any client made with CreateBuffer, and keeps its memory alive.
  absl::StatusOr<Buffer> MapBuffer(const std::string& handle,
                                   const BufferOptions& options = {}) const;
  // Zeroed host memory that this process and the server both map.
  absl::StatusOr<Buffer> CreateSharedBuffer(size_t size, const BufferOptions& options = {}) const;
  // Part of an existing POSIX shared memory object, named as for shm_open.
  absl::StatusOr<Buffer> ImportSharedMemory(const std::string& name, size_t size, size_t offset = 0,
                                            const BufferOptions& options = {}) const;
  // Any part of an allocation from cudaMalloc, which must outlive the buffer.
  absl::StatusOr<Buffer> ImportCudaMemory(void* data, size_t size,
                                          const BufferOptions& options = {}) const;

  // OK when every server says SERVING.
  absl::Status CheckHealth(const CallOptions& options = {}) const;

  const std::string& address() const;

 private:
  friend class Stream;

  void Start(const google::protobuf::Message& request, google::protobuf::Message& response,
             CallOptions options, std::function<void(const absl::Status&)> done) const;

  template <typename Response>
  absl::StatusOr<Response> CallFor(const google::protobuf::Message& request,
                                   const CallOptions& options) const {
    Response response;
    if (absl::Status status = Call(request, response, options); !status.ok()) return status;
    return response;
  }

  std::shared_ptr<transport::Servers> servers_;
};

// The description of moed.v1.Moe, for callers that work by reflection.
const google::protobuf::ServiceDescriptor& MoeService();

}  // namespace moed
