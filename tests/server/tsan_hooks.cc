// Tells ThreadSanitizer of the places where gRPC, which is not instrumented, passes an object
// of the server's to another thread. The linker's --wrap sends the server's calls here.
#include <grpc/grpc.h>
#include <sanitizer/tsan_interface.h>

// NOLINTBEGIN(bugprone-reserved-identifier,readability-identifier-naming)
extern "C" {

decltype(grpc_server_request_registered_call) __real_grpc_server_request_registered_call;
decltype(grpc_server_request_call) __real_grpc_server_request_call;
decltype(grpc_completion_queue_next) __real_grpc_completion_queue_next;
decltype(grpc_slice_new_with_user_data) __real_grpc_slice_new_with_user_data;

grpc_call_error __wrap_grpc_server_request_registered_call(
    grpc_server* server, void* method, grpc_call** call, gpr_timespec* deadline,
    grpc_metadata_array* headers, grpc_byte_buffer** message, grpc_completion_queue* own_queue,
    grpc_completion_queue* arrivals, void* tag) {
  __tsan_release(tag);
  return __real_grpc_server_request_registered_call(server, method, call, deadline, headers,
                                                    message, own_queue, arrivals, tag);
}

grpc_call_error __wrap_grpc_server_request_call(grpc_server* server, grpc_call** call,
                                                grpc_call_details* details,
                                                grpc_metadata_array* headers,
                                                grpc_completion_queue* own_queue,
                                                grpc_completion_queue* arrivals, void* tag) {
  __tsan_release(tag);
  return __real_grpc_server_request_call(server, call, details, headers, own_queue, arrivals, tag);
}

grpc_event __wrap_grpc_completion_queue_next(grpc_completion_queue* queue, gpr_timespec deadline,
                                             void* reserved) {
  const grpc_event event = __real_grpc_completion_queue_next(queue, deadline, reserved);
  if (event.type == GRPC_OP_COMPLETE) __tsan_acquire(event.tag);
  return event;
}

grpc_slice __wrap_grpc_slice_new_with_user_data(void* bytes, size_t size, void (*destroy)(void*),
                                                void* owner) {
  struct Deferred {
    void (*destroy)(void*);
    void* owner;
  };
  auto* const deferred = new Deferred{destroy, owner};
  __tsan_release(deferred);
  const auto run = [](void* argument) {
    __tsan_acquire(argument);
    const auto* own = static_cast<Deferred*>(argument);
    own->destroy(own->owner);
    delete own;
  };
  return __real_grpc_slice_new_with_user_data(bytes, size, run, deferred);
}
}
// NOLINTEND(bugprone-reserved-identifier,readability-identifier-naming)
