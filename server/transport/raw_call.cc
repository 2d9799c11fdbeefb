#include "moed/server/transport/raw_call.h"

#include <grpc/support/alloc.h>
#include <grpc/support/time.h>

#include <algorithm>
#include <cstring>
#include <utility>

#include "absl/container/inlined_vector.h"
#include "moed/server/rpc/answer.h"

namespace moed::server {
namespace {

std::string_view TextOf(const grpc_slice& slice) {
  return {reinterpret_cast<const char*>(GRPC_SLICE_START_PTR(slice)), GRPC_SLICE_LENGTH(slice)};
}

grpc_op NewOp(grpc_op_type type) {
  grpc_op op;
  std::memset(&op, 0, sizeof(op));
  op.op = type;
  return op;
}

grpc_completion_queue* NewQueue(bool polls) {
  const grpc_completion_queue_attributes kind{
      .version = 1,
      .cq_completion_type = GRPC_CQ_PLUCK,
      .cq_polling_type = polls ? GRPC_CQ_DEFAULT_POLLING : GRPC_CQ_NON_POLLING};
  return grpc_completion_queue_create(grpc_completion_queue_factory_lookup(&kind), &kind, nullptr);
}

grpc_event PluckWhenever(grpc_completion_queue* queue, void* tag) {
  return grpc_completion_queue_pluck(queue, tag, gpr_inf_future(GPR_CLOCK_MONOTONIC), nullptr);
}

grpc_slice SliceOf(const std::string& text) {
  return grpc_slice_from_copied_buffer(text.data(), text.size());
}

grpc_slice TakeAsSlice(std::string& text) {
  if (text.size() < Bytes::kLongText) return SliceOf(text);
  auto* const owner = new std::string(std::move(text));
  return grpc_slice_new_with_user_data(
      owner->data(), owner->size(), [](void* sent) { delete static_cast<std::string*>(sent); },
      owner);
}

grpc_slice TakeAsSlice(Chunk& chunk) {
  auto* const owner = new Chunk(std::move(chunk));
  return grpc_slice_new_with_user_data(
      owner->bytes().data(), owner->bytes().size(),
      [](void* sent) { delete static_cast<Chunk*>(sent); }, owner);
}

}  // namespace

gpr_timespec DeadlineAfter(std::chrono::microseconds time) {
  if (time.count() == 0) return gpr_inf_past(GPR_CLOCK_MONOTONIC);  // others round up to 1 ms
  return gpr_time_add(gpr_now(GPR_CLOCK_MONOTONIC),
                      gpr_time_from_micros(time.count(), GPR_TIMESPAN));
}

Pieces PiecesOf(const grpc_byte_buffer& message) {
  const grpc_slice_buffer& slices = message.data.raw.slice_buffer;
  Pieces pieces;
  pieces.reserve(slices.count);
  for (const grpc_slice& slice : std::span(slices.slices, slices.count)) {
    pieces.push_back(TextOf(slice));
  }
  return pieces;
}

// Operations that are sent together, and what they point to.
class RawCall::Batch {
 public:
  explicit Batch(const std::string& request_id)
      : id_{.key = grpc_slice_from_static_string(kRequestIdHeader), .value = grpc_empty_slice()},
        request_id_(request_id) {}
  ~Batch() {
    grpc_slice_unref(id_.value);
    grpc_slice_unref(details_);
  }
  Batch(const Batch&) = delete;
  Batch& operator=(const Batch&) = delete;

  void AddHeaders(bool with_id) {
    auto& headers = Add(GRPC_OP_SEND_INITIAL_METADATA).data.send_initial_metadata;
    if (!with_id || request_id_.empty()) return;
    headers.count = 1;
    headers.metadata = Id();
  }

  void AddMessage(Bytes message) {
    bytes_ = message.size();
    message_.reset(grpc_raw_byte_buffer_create(nullptr, 0));
    for (Bytes::Part& part : std::move(message).TakeParts()) {
      grpc_slice_buffer_add(&message_->data.raw.slice_buffer,
                            std::visit([](auto& own) { return TakeAsSlice(own); }, part));
    }
    Add(GRPC_OP_SEND_MESSAGE).data.send_message.send_message = message_.get();
  }

  void AddStatus(const absl::Status& status, bool with_id) {
    auto& trailers = Add(GRPC_OP_SEND_STATUS_FROM_SERVER).data.send_status_from_server;
    trailers.status = static_cast<grpc_status_code>(status.code());
    if (status.ok()) return;
    details_ = SliceOf(std::string(status.message().substr(0, Answer::kMaxStatusBytes)));
    trailers.status_details = &details_;
    if (!with_id || request_id_.empty()) return;
    trailers.trailing_metadata_count = 1;
    trailers.trailing_metadata = Id();
  }

  void AddEnd(int& cancelled) {
    Add(GRPC_OP_RECV_CLOSE_ON_SERVER).data.recv_close_on_server.cancelled = &cancelled;
  }

  bool Start(grpc_call* call) {
    return grpc_call_start_batch(call, ops_.data(), ops_.size(), this, nullptr) == GRPC_CALL_OK;
  }
  size_t bytes() const { return bytes_; }

 private:
  grpc_op& Add(grpc_op_type type) { return ops_.emplace_back(NewOp(type)); }

  grpc_metadata* Id() {
    id_.value = SliceOf(request_id_);
    return &id_;
  }

  absl::InlinedVector<grpc_op, 4> ops_;
  grpc_metadata id_;
  const std::string& request_id_;
  grpc_slice details_ = grpc_empty_slice();
  RawMessage message_;
  size_t bytes_ = 0;
};

RawCall::RawCall(const SendLimits& send_limits, bool reads_sockets)
    : send_limits_(send_limits), queue_(NewQueue(reads_sockets)) {
  grpc_call_details_init(&details_);
}

RawCall::~RawCall() {
  // Both pending operations completed when the call ended, so collecting them does not block.
  if (receiving_) PluckWhenever(queue_, &received_);
  if (end_ == End::kAwaited) PluckWhenever(queue_, &cancelled_);
  TakeFirstMessage().reset();
  grpc_metadata_array_destroy(&headers_);
  grpc_call_details_destroy(&details_);
  if (call_ != nullptr) grpc_call_unref(call_);
  grpc_completion_queue_destroy(queue_);
  if (empty_queue_ != nullptr) grpc_completion_queue_destroy(empty_queue_);
}

bool RawCall::Await(grpc_server* server, void* method, bool with_message,
                    grpc_completion_queue* arrivals, void* tag) {
  return grpc_server_request_registered_call(server, method, &call_, &details_.deadline, &headers_,
                                             with_message ? &received_ : nullptr, queue_, arrivals,
                                             tag) == GRPC_CALL_OK;
}

bool RawCall::AwaitUnregistered(grpc_server* server, grpc_completion_queue* arrivals, void* tag) {
  return grpc_server_request_call(server, &call_, &details_, &headers_, queue_, arrivals, tag) ==
         GRPC_CALL_OK;
}

std::string_view RawCall::Path() const { return TextOf(details_.method); }

std::string_view RawCall::Header(std::string_view name) const {
  for (const grpc_metadata& header : std::span(headers_.metadata, headers_.count)) {
    if (TextOf(header.key) == name) return TextOf(header.value);
  }
  return {};
}

std::string RawCall::Peer() const {
  const std::unique_ptr<char, decltype(&gpr_free)> peer(grpc_call_get_peer(call_), gpr_free);
  return peer.get();
}

bool RawCall::Expired() const {
  return gpr_time_cmp(details_.deadline, gpr_now(details_.deadline.clock_type)) <= 0;
}

bool RawCall::Cancelled() {
  if (end_ == End::kUnasked) {
    grpc_op op = NewOp(GRPC_OP_RECV_CLOSE_ON_SERVER);
    op.data.recv_close_on_server.cancelled = &cancelled_;
    if (grpc_call_start_batch(call_, &op, 1, &cancelled_, nullptr) != GRPC_CALL_OK) return true;
    end_ = End::kAwaited;
  }
  if (end_ == End::kAwaited &&
      grpc_completion_queue_pluck(queue_, &cancelled_, DeadlineAfter({}), nullptr).type ==
          GRPC_OP_COMPLETE) {
    end_ = End::kSeen;
  }
  return end_ == End::kSeen;  // before Finish, only cancelling ends a call
}

void RawCall::ReadSockets() {
  if (empty_queue_ == nullptr) empty_queue_ = NewQueue(/*polls=*/true);
  grpc_completion_queue_pluck(empty_queue_, this, DeadlineAfter({}), nullptr);
}

void RawCall::StartReceiving() {
  if (receiving_) return;
  grpc_op op = NewOp(GRPC_OP_RECV_MESSAGE);
  op.data.recv_message.recv_message = &received_;
  receiving_ = grpc_call_start_batch(call_, &op, 1, &received_, nullptr) == GRPC_CALL_OK;
}

std::optional<RawMessage> RawCall::Receive(std::chrono::microseconds patience) {
  StartReceiving();
  if (!receiving_) return RawMessage();
  const grpc_event event =
      grpc_completion_queue_pluck(queue_, &received_, DeadlineAfter(patience), nullptr);
  if (event.type == GRPC_QUEUE_TIMEOUT) return std::nullopt;
  receiving_ = false;
  RawMessage message(std::exchange(received_, nullptr));
  if (event.success == 0) message.reset();
  return message;
}

bool RawCall::SendHeaders() {
  Batch batch(request_id_);
  batch.AddHeaders(/*with_id=*/true);
  sent_headers_ = true;
  return Run(batch);
}

bool RawCall::Send(Bytes message) {
  Batch batch(request_id_);
  batch.AddMessage(std::move(message));
  return Run(batch);
}

void RawCall::Finish(const absl::Status& status, std::optional<Bytes> message) {
  Batch batch(request_id_);
  // A client's gRPC retries only a call that got no headers, so a failure's id is in the trailers.
  if (!sent_headers_) batch.AddHeaders(/*with_id=*/status.ok());
  if (message.has_value()) batch.AddMessage(*std::move(message));
  batch.AddStatus(status, /*with_id=*/!sent_headers_);
  if (end_ == End::kUnasked) batch.AddEnd(cancelled_);
  Run(batch);
}

void RawCall::Abort(const absl::Status& status) {
  grpc_call_cancel_with_status(call_, static_cast<grpc_status_code>(status.code()),
                               std::string(status.message()).c_str(), nullptr);
}

bool RawCall::Run(Batch& batch) {
  constexpr std::chrono::milliseconds kInterval(500);
  const auto pluck = [&] {
    return grpc_completion_queue_pluck(queue_, &batch, DeadlineAfter(kInterval), nullptr);
  };
  if (!batch.Start(call_)) {
    Abort(absl::InternalError("gRPC refused the response"));
    return false;
  }
  const std::chrono::seconds patience =
      send_limits_.timeout + std::chrono::seconds(batch.bytes() >> 20);
  uint64_t shortages = send_limits_.shortages();
  // This counts intervals instead of reading the clock, so time for which the server was paused is
  // not held against the client.
  for (auto waited = kInterval;; waited += kInterval) {
    if (const grpc_event event = pluck(); event.type == GRPC_OP_COMPLETE) return event.success != 0;
    const uint64_t before = std::exchange(shortages, send_limits_.shortages());
    if (waited * (shortages == before ? 1 : 10) >= patience) break;
    if (Clock::now() >= send_limits_.end.load()) break;
  }
  Abort(absl::ResourceExhaustedError("response: was not read within send_timeout_seconds"));
  while (pluck().type != GRPC_OP_COMPLETE) socket_->Cut();
  return false;
}

}  // namespace moed::server
