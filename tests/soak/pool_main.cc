// Many clients call two shards with two replicas each, while one server after another is killed,
// frozen or restarted. Every call must succeed, with the bits that the undisturbed pool gave. It
// prints the memory of the servers and of the clients as it goes.

#include <malloc.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <cmath>
#include <csignal>
#include <mutex>
#include <numeric>
#include <random>
#include <thread>

#include "absl/flags/flag.h"
#include "absl/flags/parse.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/clock.h"
#include "moed/client/cpp/client.h"
#include "moed/client/cpp/tensors.h"
#include "moed/kernels/core/status_macros.h"
#include "moed/tests/support/folder.h"
#include "moed/tests/support/process.h"

ABSL_FLAG(int, turns, 60, "how many times a server is killed, frozen or restarted");
ABSL_FLAG(int, calls, 50, "that each client must finish while the server is out, and again after");
ABSL_FLAG(int, clients, 64, "half of them on TCP, half on Unix sockets");
ABSL_FLAG(std::string, device, "auto", "the servers' --device");

namespace moed::soak {
namespace {

using test::Eventually;
using test::ServerProcess;
using Random = std::mt19937;

constexpr int kServers = 4;
constexpr int kLayers = 2;
constexpr int kHidden = 64;
constexpr int kKnownTokens = 256;
constexpr size_t kRowBytes = kHidden * sizeof(float);

absl::StatusOr<std::unique_ptr<ServerProcess>> Serve(const std::string& socket,
                                                     std::vector<std::string> flags) {
  flags.push_back("--model=" + test::SourcePath("tests/cases/layers/granite/model"));
  flags.push_back("--device=" + absl::GetFlag(FLAGS_device));
  MOED_ASSIGN_OR_RETURN(auto server, ServerProcess::Start(socket, flags));
  MOED_RETURN_IF_ERROR(Client(server->unix_address()).CheckHealth({.wait_for_server = true}));
  return server;
}

// A token's bits do not depend on its batch, so any mix of known tokens has a known answer.
struct KnownTokens {
  struct Call {
    v1::ForwardRequest request;
    std::string answer;
  };

  absl::Status Learn(const Client& pool, const Client& whole) {
    Random random(1);
    std::vector<float> values(size_t{kKnownTokens} * kHidden);
    for (float& value : values) value = std::normal_distribution<float>()(random);
    v1::ForwardRequest request;
    *request.mutable_x() = F32Tensor({kKnownTokens, kHidden}, values);
    x = request.x().data();
    for (int layer = 0; layer < kLayers; ++layer) {
      request.set_layer(layer);
      MOED_ASSIGN_OR_RETURN(const v1::ForwardResponse summed, pool.Forward(request));
      MOED_ASSIGN_OR_RETURN(const v1::ForwardResponse unsplit, whole.Forward(request));
      const auto near = [](float a, float b) {
        return std::abs(a - b) <= 1e-4 * (1 + std::abs(b));
      };
      if (!std::ranges::equal(*ToFloats(summed.x()), *ToFloats(unsplit.x()), near)) {
        return absl::DataLossError("the shards' answer is not a whole server's");
      }
      answers[layer] = summed.x().data();
    }
    return absl::OkStatus();
  }

  Call Draw(Random& random) const {
    // Mostly decoding, and now and then enough tokens to go through shared memory.
    const int tokens = random() % 32 == 0 ? kKnownTokens : 1 + static_cast<int>(random() % 4);
    Call call;
    call.request.set_layer(static_cast<int>(random() % kLayers));
    *call.request.mutable_x() = EmptyTensor(v1::DTYPE_F32, {tokens, kHidden});
    for (int i = 0; i < tokens; ++i) {
      const size_t row = random() % kKnownTokens * kRowBytes;
      call.request.mutable_x()->mutable_data()->append(x, row, kRowBytes);
      call.answer.append(answers[call.request.layer()], row, kRowBytes);
    }
    return call;
  }

  std::string x;
  std::array<std::string, kLayers> answers;
};

// Makes two calls in one of the client's four ways.
absl::Status CallTwice(const Client& client, Stream& stream, const KnownTokens& known,
                       Random& random) {
  const std::array calls = {known.Draw(random), known.Draw(random)};
  std::array<v1::ForwardResponse, 2> responses;
  const auto way = random() % 4;
  if (way == 0) {
    for (int i : {0, 1}) MOED_RETURN_IF_ERROR(client.Call(calls[i].request, responses[i]));
  } else if (way == 1) {
    for (int i : {0, 1}) MOED_RETURN_IF_ERROR(stream.Call(calls[i].request, responses[i]));
  } else if (way == 2) {
    for (int i : {0, 1}) MOED_RETURN_IF_ERROR(stream.Send(calls[i].request));
    for (int i : {0, 1}) MOED_RETURN_IF_ERROR(stream.Receive(responses[i]));
  } else {
    auto later = client.CallAsync(calls[1].request);
    MOED_RETURN_IF_ERROR(client.Call(calls[0].request, responses[0]));
    MOED_ASSIGN_OR_RETURN(responses[1], later.get());
  }
  for (int i : {0, 1}) {
    if (responses[i].x().data() == calls[i].answer) continue;
    return absl::DataLossError(absl::StrCat("a wrong answer, in way ", way));
  }
  return absl::OkStatus();
}

class PoolSoak {
 public:
  absl::Status Run() {
    for (int i = 0; i < kServers; ++i) MOED_RETURN_IF_ERROR(Start(i));
    {
      MOED_ASSIGN_OR_RETURN(const auto whole, Serve(folder_.Path("whole"), {}));
      MOED_RETURN_IF_ERROR(known_.Learn(Client(Addresses(true)), Client(whole->unix_address())));
    }
    absl::PrintF("%7s %9s %-11s | %-27s | %s\n", "seconds", "calls", "server",
                 "servers' RSS in MiB", "clients' RSS, heap in use, and threads");
    {
      std::vector<std::jthread> clients(finished_.size());
      for (int i = 0; i < std::ssize(finished_); ++i) {
        clients[i] = std::jthread([this, i, addresses = Addresses(i % 2 == 0)](
                                      const std::stop_token& stop) { Load(i, addresses, stop); });
      }
      Fail(AwaitEachClient());
      for (int turn = 0; turn < absl::GetFlag(FLAGS_turns) && !failed_; ++turn) Fail(Disturb(turn));
      for (std::jthread& client : clients) client.request_stop();
    }
    MOED_RETURN_IF_ERROR(failure_);
    MOED_RETURN_IF_ERROR(CheckNothingIsLeft());
    absl::PrintF("No wrong answer and no lost call in %d calls.\n", Calls());
    return absl::OkStatus();
  }

 private:
  // Again on the same addresses, if it has run before.
  absl::Status Start(int index) {
    const std::string socket = folder_.Path(absl::StrCat(index));
    std::vector<std::string> flags = {
        absl::StrCat("--shard=", index % 2, "/2"), "--drain-seconds=1",
        "--placement=" + test::SourcePath("tests/cases/placements/granite-v1.json")};
    if (servers_[index] != nullptr) {
      flags.push_back(absl::StrCat("--listen=", servers_[index]->tcp_address(), ",unix:", socket));
    }
    MOED_ASSIGN_OR_RETURN(servers_[index], Serve(socket, flags));
    return absl::OkStatus();
  }

  std::string Addresses(bool unix_sockets) const {
    return absl::StrJoin(servers_, ",", [&](std::string* out, const auto& server) {
      *out += unix_sockets ? server->unix_address() : server->tcp_address();
    });
  }

  void Load(int index, const std::string& addresses, const std::stop_token& stop) {
    Random random(index);
    while (!stop.stop_requested() && !failed_) {
      // An eighth of the clients keep starting afresh, and so meet a pool with a server out.
      const Client client(addresses);
      Stream stream(client);
      do {
        Fail(CallTwice(client, stream, known_, random));
        finished_[index] += 2;
      } while (!stop.stop_requested() && !failed_ && (index % 16 > 1 || random() % 32 != 0));
    }
  }

  // The server stays out until all clients have got on without it.
  absl::Status Disturb(int turn) {
    constexpr std::array kEvents = {"killed", "frozen", "restarted"};
    const int event = turn % std::ssize(kEvents);
    const int index = turn % kServers;
    ServerProcess& server = *servers_[index];
    if (!server.Running()) return absl::DataLossError("a server has ended: " + server.err());
    if (event == 0) server.Stop(SIGKILL);
    if (event == 1) server.Pause();
    if (event == 2 && server.Stop(SIGTERM) != 0) {
      return absl::DataLossError("a server did not stop cleanly: " + server.err());
    }
    const absl::Status without = AwaitEachClient();
    server.Resume();
    MOED_RETURN_IF_ERROR(without);
    if (!server.Running()) MOED_RETURN_IF_ERROR(Start(index));
    MOED_RETURN_IF_ERROR(AwaitEachClient());

    absl::PrintF("%7.1f %9d %d %-9s |", absl::ToDoubleSeconds(absl::Now() - start_), Calls(), index,
                 kEvents[event]);
    for (const auto& each : servers_) {
      absl::PrintF(" %6.1f", test::StatusField(each->id(), "VmRSS") / 1024.0);
    }
    absl::PrintF(" | %6.1f %6.1f %5d\n", test::StatusField(getpid(), "VmRSS") / 1024.0,
                 mallinfo2().uordblks / 0x1p20, test::StatusField(getpid(), "Threads"));
    std::fflush(stdout);
    return absl::OkStatus();
  }

  absl::Status AwaitEachClient() {
    const std::vector<int64_t> before(finished_.begin(), finished_.end());
    for (size_t i = 0; i < before.size(); ++i) {
      const int64_t goal = before[i] + absl::GetFlag(FLAGS_calls);
      if (Eventually([&] { return failed_ || finished_[i] >= goal; })) continue;
      return absl::DataLossError(absl::StrCat("client ", i, " is stuck"));
    }
    return absl::OkStatus();
  }

  absl::Status CheckNothingIsLeft() const {
    for (const auto& server : servers_) {
      const Client client(server->unix_address());
      v1::GetInfoResponse info;
      const auto is_idle = [&] {
        return client.Call(v1::GetInfoRequest(), info).ok() &&
               info.host_bytes() + info.open_exchanges() + info.running_calls() +
                       info.queued_calls() ==
                   0;
      };
      if (Eventually(is_idle)) continue;
      return absl::DataLossError("a server still holds: " + info.ShortDebugString());
    }
    return absl::OkStatus();
  }

  int64_t Calls() const { return std::accumulate(finished_.begin(), finished_.end(), int64_t{0}); }

  void Fail(const absl::Status& status) {
    if (status.ok()) return;
    const std::lock_guard lock(mutex_);
    failure_.Update(status);
    failed_ = true;
  }

  const test::Folder folder_;
  std::array<std::unique_ptr<ServerProcess>, kServers> servers_;
  KnownTokens known_;
  const absl::Time start_ = absl::Now();
  std::vector<std::atomic<int64_t>> finished_ =
      std::vector<std::atomic<int64_t>>(std::max(absl::GetFlag(FLAGS_clients), 1));
  std::atomic<bool> failed_ = false;
  std::mutex mutex_;
  absl::Status failure_;
};

}  // namespace
}  // namespace moed::soak

int main(int argc, char** argv) {
  absl::ParseCommandLine(argc, argv);
  // Debian's abseil has this on, which makes each of gRPC's locks take a global one.
  absl::SetMutexDeadlockDetectionMode(absl::OnDeadlockCycle::kIgnore);
  const absl::Status status = moed::soak::PoolSoak().Run();
  if (!status.ok()) absl::FPrintF(stderr, "moed_pool_soak: %s\n", status.ToString());
  return status.ok() ? 0 : 1;
}
