#include "moed/client/cpp/transport/pipe.h"

#include <deque>
#include <utility>

#include "absl/time/clock.h"
#include "grpcpp/channel.h"
#include "grpcpp/client_context.h"
#include "grpcpp/completion_queue.h"
#include "grpcpp/generic/generic_stub.h"
#include "moed/kernels/core/status_macros.h"

namespace moed::transport {
namespace {

constexpr absl::Duration kQuietSpell = absl::Milliseconds(20);
constexpr absl::Duration kHangUpTime = absl::Seconds(1);
constexpr char kEndedByAnother[] =
    "another call timed out or was cancelled, which ended the stream";

// A tag on the completion queue is the address of the flag that says that the step is under way.
class GrpcPipe final : public Pipe {
 public:
  explicit GrpcPipe(Endpoint& endpoint) : endpoint_(endpoint) {}

  ~GrpcPipe() override {
    if (call_ != nullptr && !ended()) {
      if (unanswered_ > 0 || !HangUp()) context_.TryCancel();
      Finish();
    }
    call_.reset();
    queue_.Shutdown();
    while (Next(absl::InfiniteFuture())) {
    }
  }

  absl::Status Start(const Terms& terms) {
    MOED_ASSIGN_OR_RETURN(connection_, endpoint_.Start(context_, terms));
    sending_ = true;
    call_ = grpc::GenericStub(connection_->channel)
                .PrepareCall(&context_, "/moed.v1.Moe/Exchange", &queue_);
    call_->StartCall(&sending_);
    return Await(terms, /*reads=*/false, [&] { return !sending_; });
  }

  absl::Status Write(const grpc::ByteBuffer& message, const Terms& terms) override {
    if (terms.stop.stop_requested()) return absl::CancelledError("the call was cancelled");
    if (ended()) return end_;
    sending_ = true;
    ++unanswered_;
    call_->Write(message, &sending_);
    return Await(terms, /*reads=*/true, [&] { return !sending_; });
  }

  absl::StatusOr<grpc::ByteBuffer> Read(const Terms& terms) override {
    const auto has_answer = [&] { return !answers_.empty(); };
    if (!has_answer()) {
      if (ended()) return end_;
      absl::Status status;
      const auto await = [&] { status = Await(terms, /*reads=*/true, has_answer); };
      const auto poll = [&] {
        Poll();
        return has_answer() || failed_ || terms.stop.stop_requested() ||
               absl::Now() > terms.deadline;
      };
      spinner_.Wait(poll, await);
      if (!has_answer() && !ended()) await();  // which says why
      if (!has_answer()) return status;
    }
    grpc::ByteBuffer answer;
    answer.Swap(&answers_.front());
    answers_.pop_front();
    --unanswered_;
    return answer;
  }

  bool IsOpen() override {
    const absl::Time now = absl::Now();
    if (!ended() && now - std::exchange(last_used_, now) > kQuietSpell) {
      Poll();
      if (failed_) End(endpoint_.Conclude(Finish(), *connection_, Terms())).IgnoreError();
    }
    return !ended();
  }

 private:
  bool ended() const { return !end_.ok(); }

  void StartReading() {
    if (!std::exchange(reading_, true)) call_->Read(&incoming_, &reading_);
  }

  void Poll() {
    StartReading();
    Next(gpr_inf_past(GPR_CLOCK_MONOTONIC));
  }

  // Lets the server end the stream with OK, where a cancellation would count as an error.
  bool HangUp() {
    sending_ = true;
    call_->WritesDone(&sending_);
    StartReading();
    const absl::Time deadline = absl::Now() + kHangUpTime;
    while (reading_ && Next(deadline)) {
    }
    return !reading_ && answers_.empty();
  }

  bool Next(absl::Time deadline) {
    return Next(grpc::TimePoint<std::chrono::system_clock::time_point>(absl::ToChronoTime(deadline))
                    .raw_time());
  }

  // Handles one event, or returns false.
  bool Next(gpr_timespec deadline) {
    void* tag = nullptr;
    bool ok = false;
    if (queue_.AsyncNext(&tag, &ok, deadline) != grpc::CompletionQueue::GOT_EVENT) return false;
    Handle(tag, ok);
    return true;
  }

  // The same once the stream has failed or has been cancelled.
  void NextAfterEnd() {
    void* tag = nullptr;
    bool ok = false;
    endpoint_.AwaitEnd(queue_, tag, ok);
    Handle(tag, ok);
  }

  void Handle(void* tag, bool ok) {
    *static_cast<bool*>(tag) = false;
    failed_ |= !ok;
    if (ok && tag == &reading_) answers_.emplace_back().Swap(&incoming_);
  }

  absl::Status Await(const Terms& terms, bool reads, absl::FunctionRef<bool()> done) {
    const std::stop_callback cancel(terms.stop, [&] { context_.TryCancel(); });
    while (!failed_ && !done()) {
      if (reads) StartReading();
      // An answer that waits in the socket is taken even by a caller who comes late.
      if (!Next(std::max(terms.deadline, absl::Now() + absl::Milliseconds(1)))) {
        context_.TryCancel();
        Finish();
        return End(endpoint_.TimedOut(terms, connection_.get()));
      }
    }
    if (!failed_) return absl::OkStatus();
    return End(endpoint_.Conclude(Finish(), *connection_, terms));
  }

  // Never OK.
  grpc::Status Finish() {
    // gRPC holds the status back until every message before it has been read.
    while (sending_ || reading_) NextAfterEnd();
    for (failed_ = false; !failed_;) {
      StartReading();
      NextAfterEnd();
    }
    grpc::Status status;
    bool finishing = true;
    call_->Finish(&status, &finishing);
    while (finishing) NextAfterEnd();
    return status.ok() ? grpc::Status(grpc::StatusCode::UNAVAILABLE, "it closed the stream")
                       : status;
  }

  absl::Status End(absl::Status cause) {
    const bool own_cause = absl::IsDeadlineExceeded(cause) || absl::IsCancelled(cause);
    end_ = own_cause ? absl::UnavailableError(kEndedByAnother) : cause;
    return cause;
  }

  Endpoint& endpoint_;
  std::shared_ptr<const Connection> connection_;
  Spinner spinner_{endpoint_.options()};
  grpc::CompletionQueue queue_;
  grpc::ClientContext context_;
  std::unique_ptr<grpc::GenericClientAsyncReaderWriter> call_;
  int unanswered_ = 0;
  bool sending_ = false;
  bool reading_ = false;
  bool failed_ = false;
  absl::Time last_used_ = absl::Now();
  grpc::ByteBuffer incoming_;
  std::deque<grpc::ByteBuffer> answers_;
  absl::Status end_;  // for the calls behind the one that met it
};

}  // namespace

absl::StatusOr<std::shared_ptr<Pipe>> Pipe::Open(Endpoint& endpoint, const Terms& terms) {
  auto pipe = std::make_shared<GrpcPipe>(endpoint);
  MOED_RETURN_IF_ERROR(pipe->Start(terms));
  return pipe;
}

}  // namespace moed::transport
