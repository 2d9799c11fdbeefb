// Runs an MoE layer across three processes, and again in one, and compares their bits and times.
//
//   attention (this process) ── Dispatch ──▶ moed: rows and plan into its own buffers
//                            ── "run" ─────▶ expert worker (a child): has the rows mapped
//                            ◀─ Unpermute ── moed: the weighted sum, into attention's memory

#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <functional>
#include <string>
#include <vector>

#include "absl/flags/flag.h"
#include "absl/flags/parse.h"
#include "absl/strings/str_format.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/clock.h"
#include "model.h"
#include "moed/client/cpp/client.h"

ABSL_FLAG(std::string, server, "unix:/tmp/moed.sock", "the server's unix:PATH");
ABSL_FLAG(int, batches, 32, "micro-batches in each pass");
ABSL_FLAG(int, tokens, 0, "tokens in a micro-batch; by default 128 on a GPU and 16 on the CPU");
ABSL_FLAG(bool, small, false, "use the CPU's small layer on a GPU too");

namespace example {
namespace {

namespace v1 = moed::v1;

constexpr int kMicroBatches = 2;
constexpr char kRowFormat[] = "  %-32s %12s %10s %10s\n";

// The engine's own channel between its two processes.
class Link {
 public:
  explicit Link(int socket) : socket_(socket) {}
  Link(const Link&) = delete;
  Link& operator=(const Link&) = delete;
  ~Link() { close(socket_); }

  void Send(const std::string& message) const {
    if (send(socket_, message.data(), message.size(), MSG_NOSIGNAL) < 0) Fail();
  }

  std::string Receive() const {
    char message[256];
    const ssize_t size = recv(socket_, message, sizeof(message), 0);
    if (size <= 0) Fail();
    return {message, static_cast<size_t>(size)};
  }

 private:
  [[noreturn]] static void Fail() { throw std::runtime_error("the other process has ended"); }

  int socket_;
};

// What both processes start from.
struct Node {
  moed::Client client{absl::GetFlag(FLAGS_server)};
  v1::Device server_device = Check(client.GetInfo()).device();
  bool on_gpu = server_device.kind() == v1::DEVICE_KIND_CUDA;
  std::unique_ptr<Device> device = on_gpu ? OpenGpu(server_device.uuid()) : OpenCpu();

  Sizes sizes() const {
    Sizes chosen =
        on_gpu && !absl::GetFlag(FLAGS_small) ? Sizes{128, 7168, 2048} : Sizes{16, 128, 64};
    if (absl::GetFlag(FLAGS_tokens) > 0) chosen.tokens = absl::GetFlag(FLAGS_tokens);
    return chosen;
  }

  // Memory of this process that the server can reach.
  moed::Buffer Share(size_t bytes) const {
    return Check(on_gpu ? client.ImportCudaMemory(device->Allocate(bytes), bytes)
                        : client.CreateSharedBuffer(bytes));
  }
};

// It gets each micro-batch's handles, and then the numbers of those to run.
void RunWorker(const Link& attention) {
  const Node node;
  Experts experts(*node.device, node.sizes());
  moed::Buffer rows[kMicroBatches];
  moed::Buffer offsets[kMicroBatches];
  for (int i = 0; i < kMicroBatches; ++i) {
    rows[i] = Check(node.client.MapBuffer(attention.Receive()));
    offsets[i] = Check(node.client.MapBuffer(attention.Receive()));
  }
  attention.Send("ready");
  for (std::string next = attention.Receive(); next != "stop"; next = attention.Receive()) {
    const int i = std::stoi(next);
    experts.Run(rows[i].data(), offsets[i].data());
    node.device->Wait();  // the rows are the server's again once we answer
    attention.Send("done");
  }
}

// Buffers and requests are made once, so that the server replays the same graphs.
struct MicroBatch {
  MicroBatch(const Node& node, const Sizes& sizes)
      : x(node.Share(sizes.token_bytes())),
        logits(node.Share(sizes.logit_bytes())),
        out(node.Share(sizes.token_bytes())),
        rows(Check(node.client.CreateBuffer(sizes.row_bytes()))),
        offsets(Check(node.client.CreateBuffer(Sizes::offset_bytes()))),
        slot_rows(Check(node.client.CreateBuffer(sizes.slot_bytes()))),
        weights(Check(node.client.CreateBuffer(sizes.slot_bytes()))) {
    v1::Router& router = *dispatch.mutable_router();
    router.set_top_k(kTopK);
    router.set_score(v1::SCORE_SIGMOID);
    router.set_renormalize(true);
    router.set_scale(kRoutedScale);
    *dispatch.mutable_x() = x.Tensor(v1::DTYPE_BF16, {sizes.tokens, sizes.hidden});
    *dispatch.mutable_logits() = logits.Tensor(v1::DTYPE_BF16, {sizes.tokens, kExperts});
    auto& into = *dispatch.mutable_into();
    into["y"] = rows.Slice();
    into["offsets"] = offsets.Slice();
    into["slot_rows"] = slot_rows.Slice();
    into["weights"] = weights.Slice();
    for (const auto& [name, slice] : into) dispatch.add_want(name);  // and nothing in the answer

    *unpermute.mutable_y() = rows.Tensor(v1::DTYPE_BF16, {sizes.rows(), sizes.hidden});
    *unpermute.mutable_slot_rows() = slot_rows.Tensor(v1::DTYPE_I32, {sizes.tokens, kTopK});
    *unpermute.mutable_weights() = weights.Tensor(v1::DTYPE_F32, {sizes.tokens, kTopK});
    (*unpermute.mutable_into())["x"] = out.Slice();
  }

  moed::Buffer x, logits, out;                     // this process's memory
  moed::Buffer rows, offsets, slot_rows, weights;  // the server's
  v1::DispatchRequest dispatch;
  v1::UnpermuteRequest unpermute;
};

struct Times {
  std::vector<absl::Duration> micro_batch;  // of a pass, divided by its micro-batches
  std::vector<absl::Duration> dispatch;
  std::vector<absl::Duration> unpermute;
};

class DisaggregatedLayer {
 public:
  DisaggregatedLayer(const Node& node, Attention& attention, const Link& worker)
      : device_(*node.device), attention_(attention), worker_(worker), stream_(node.client) {
    for (int i = 0; i < kMicroBatches; ++i) {
      const MicroBatch& made = slots_.emplace_back(node, node.sizes());
      worker.Send(made.rows.handle());
      worker.Send(made.offsets.handle());
    }
    worker.Receive();
  }

  // With two in flight, attention and moed work on one micro-batch while the experts have the
  // other.
  void Run(int batches, int in_flight, std::byte* results, Times& times) {
    for (int next = 0, oldest = 0; oldest < batches; ++oldest) {
      while (next < std::min(oldest + in_flight, batches)) Start(next++, times);
      Finish(oldest, results, times);
    }
    device_.Wait();
  }

  // The same calls while the other two processes leave the device alone.
  void RunOnlyMoed(int batches, Times& times) {
    for (int batch = 0; batch < batches; ++batch) {
      times.dispatch.push_back(Call(slots_.front().dispatch));
      times.unpermute.push_back(Call(slots_.front().unpermute));
    }
  }

 private:
  // Returns how long it took.
  template <typename Request>
  absl::Duration Call(const Request& request) {
    const absl::Time start = absl::Now();
    moed::ResponseTo<Request> response;
    Check(stream_.Call(request, response));
    return absl::Now() - start;
  }

  void Start(int batch, Times& times) {
    const MicroBatch& slot = slots_[batch % kMicroBatches];
    attention_.Run(batch, slot.x.data(), slot.logits.data());
    device_.Wait();  // a client finishes its own work on the memory before it calls
    times.dispatch.push_back(Call(slot.dispatch));
    worker_.Send(std::to_string(batch % kMicroBatches));
  }

  void Finish(int batch, std::byte* results, Times& times) {
    const MicroBatch& slot = slots_[batch % kMicroBatches];
    worker_.Receive();
    times.unpermute.push_back(Call(slot.unpermute));
    device_.Copy(results + batch * slot.out.size(), slot.out.data(), slot.out.size());
  }

  Device& device_;
  Attention& attention_;
  const Link& worker_;
  moed::Stream stream_;
  std::vector<MicroBatch> slots_;
};

std::string MedianMicroseconds(std::vector<absl::Duration> times) {
  if (times.empty()) return "-";
  std::ranges::sort(times);
  return std::to_string(absl::ToInt64Microseconds(times[times.size() / 2]));
}

// Prints the times of some passes over the micro-batches, and returns the last one's output.
std::vector<Bf16> Timed(const char* name, const Node& node, int batches,
                        const std::function<void(std::byte* results, Times&)>& pass) {
  constexpr int kPasses = 5;
  const size_t bytes = batches * node.sizes().token_bytes();
  auto* const results = static_cast<std::byte*>(node.device->Allocate(bytes));
  Times times;
  for (int i = 0; i < kPasses; ++i) {
    const absl::Time start = absl::Now();
    pass(results, times);
    times.micro_batch.push_back((absl::Now() - start) / batches);
  }
  absl::PrintF(kRowFormat, name, MedianMicroseconds(times.micro_batch),
               MedianMicroseconds(times.dispatch), MedianMicroseconds(times.unpermute));
  std::vector<Bf16> output(bytes / sizeof(Bf16));
  node.device->Copy(output.data(), results, bytes);
  node.device->Wait();
  return output;
}

double RootMeanSquare(const std::vector<Bf16>& values) {
  double sum = 0;
  for (const uint32_t bits : values) sum += std::pow(std::bit_cast<float>(bits << 16), 2);
  return std::sqrt(sum / values.size());
}

void RunAttention(const Link& worker) {
  const Node node;
  const Sizes sizes = node.sizes();
  const int batches = std::max(absl::GetFlag(FLAGS_batches), 1);
  absl::PrintF("%s: %d tokens of %d values, %d of %d experts each, intermediate size %d\n\n",
               node.server_device.description(), sizes.tokens, sizes.hidden, kTopK, kExperts,
               sizes.intermediate);
  Attention attention(*node.device, sizes, batches);
  LibraryLayer library(*node.device, sizes, attention);
  DisaggregatedLayer served(node, attention, worker);

  absl::PrintF(kRowFormat, "median us", "micro-batch", "Dispatch", "Unpermute");
  const auto want = Timed("one process, with the library", node, batches,
                          [&](std::byte* results, Times&) { library.Run(batches, results); });
  const auto serial =
      Timed("three processes, one in flight", node, batches,
            [&](std::byte* results, Times& times) { served.Run(batches, 1, results, times); });
  const auto overlapped =
      Timed("three processes, two in flight", node, batches,
            [&](std::byte* results, Times& times) { served.Run(batches, 2, results, times); });
  Timed("moed's calls, with no GEMMs", node, batches,
        [&](std::byte*, Times& times) { served.RunOnlyMoed(batches, times); });
  worker.Send("stop");

  const double magnitude = RootMeanSquare(want);
  if (!std::isnormal(magnitude)) throw std::runtime_error("the output is zero or not finite");
  if (serial != want || overlapped != want) throw std::runtime_error("the outputs differ");
  absl::PrintF("\nThe outputs are equal, bit for bit: %d values, root mean square %.4f.\n",
               want.size(), magnitude);
}

int RunRole(const char* name, void (*role)(const Link&), int socket) {
  try {
    role(Link(socket));
    return 0;
  } catch (const std::exception& error) {
    absl::FPrintF(stderr, "moed_disaggregated: %s: %s\n", name, error.what());
    return 1;
  }
}

}  // namespace
}  // namespace example

int main(int argc, char** argv) {
  absl::ParseCommandLine(argc, argv);
  // Debian's abseil checks every lock for deadlocks by default, which slows gRPC.
  absl::SetMutexDeadlockDetectionMode(absl::OnDeadlockCycle::kIgnore);
  // Before gRPC or CUDA has started, neither of which survives a fork.
  int sockets[2];
  const pid_t worker = socketpair(AF_UNIX, SOCK_SEQPACKET, 0, sockets) == 0 ? fork() : -1;
  if (worker < 0) {
    std::perror("moed_disaggregated: cannot start the worker");
    return 1;
  }
  close(sockets[worker == 0 ? 0 : 1]);
  if (worker == 0) return example::RunRole("worker", example::RunWorker, sockets[1]);
  const int status = example::RunRole("attention", example::RunAttention, sockets[0]);
  int worker_status = 0;
  waitpid(worker, &worker_status, 0);
  return status != 0 || worker_status != 0 ? 1 : 0;
}
