// Starts a server and sends it mixed calls from many clients, among them bad requests,
// cancellations and client processes that are killed. It checks every answer, prints the server's
// memory as it goes, and at the end checks that the server holds nothing for the clients that have
// left.

#include <unistd.h>

#include <csignal>
#include <mutex>
#include <thread>

#include "absl/flags/flag.h"
#include "absl/flags/parse.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/time/clock.h"
#include "moed/client/cpp/client.h"
#include "moed/kernels/core/status_macros.h"
#include "moed/tests/soak/caller.h"
#include "moed/tests/support/folder.h"
#include "moed/tests/support/process.h"

ABSL_FLAG(int64_t, calls, 1'000'000, "stop after this many calls");
ABSL_FLAG(int, seconds, 1800, "or after this long");
ABSL_FLAG(int, clients, 64, "half of them on TCP, half on a Unix socket");
ABSL_FLAG(std::string, device, "auto", "the server's --device");
ABSL_FLAG(std::string, doomed_client_of, "",
          "used by the soak itself: call this server until killed");
ABSL_FLAG(int, doomed_seed, 0, "likewise");

namespace moed::soak {
namespace {

using test::Eventually;
using test::Process;
using test::ProgramPath;
using test::ServerProcess;
using test::StatusField;

constexpr int kReports = 10;
constexpr absl::Duration kKillInterval = absl::Milliseconds(500);
constexpr double kMib = 1 << 20;

// It says when it holds buffers and a stream. A starved process can miss its short lease, so only a
// wrong answer ends it.
absl::Status CallUntilKilled(const std::string& address) {
  Tally tally;
  const std::unique_ptr<Caller> caller =
      Caller::Make(address, absl::GetFlag(FLAGS_doomed_seed), /*doomed=*/true, tally);
  for (int act = 0;; ++act) {
    absl::Status status = caller->Act();
    if (!status.ok() && !absl::StrContains(status.ToString(), "NOT_FOUND")) return status;
    if (act == 20) absl::FPrintF(stderr, "busy\n");
  }
}

class Soak {
 public:
  explicit Soak(ServerProcess& server)
      : server_(server), observer_(server.unix_address(), {.connect_timeout = absl::Seconds(30)}) {}

  absl::Status Run() {
    absl::PrintF("%7s %9s | %8s %8s %8s %8s | %8s %8s %8s %8s | %s\n", "seconds", "calls",
                 "RSS MiB", "device", "pinned", "leased", "buffers", "regions", "streams",
                 "threads", "clients' RSS");
    MOED_RETURN_IF_ERROR(Report().status());
    {
      std::vector<std::jthread> clients(std::max(absl::GetFlag(FLAGS_clients), 1));
      for (size_t i = 0; i < clients.size(); ++i) clients[i] = std::jthread([this, i] { Load(i); });
      Fail(Supervise());
    }
    MOED_RETURN_IF_ERROR(failure_);
    MOED_RETURN_IF_ERROR(CheckNothingIsLeft());
    MOED_RETURN_IF_ERROR(CheckLoadCounter());
    absl::PrintF(
        "No wrong answer in %d calls, of which %d were bad and %d abandoned; "
        "%d clients were killed.\n",
        tally_.calls.load(), tally_.refused.load(), tally_.abandoned.load(), killed_);
    return absl::OkStatus();
  }

 private:
  const std::string& AddressFor(int client) const {
    return client % 2 == 0 ? server_.unix_address() : server_.tcp_address();
  }

  double Progress() const {
    return std::max(static_cast<double>(tally_.calls) / max_calls_,
                    absl::FDivDuration(absl::Now() - start_, max_time_));
  }

  bool Over() const { return failed_ || Progress() >= 1; }

  void Fail(const absl::Status& status) {
    if (status.ok()) return;
    const std::lock_guard lock(mutex_);
    failure_.Update(status);
    failed_ = true;
  }

  void Load(int client) {
    const auto caller = Caller::Make(AddressFor(client), client, /*doomed=*/false, tally_);
    while (!Over()) Fail(caller->Act());
  }

  absl::Status Supervise() {
    int reports = 1;
    do {
      MOED_RETURN_IF_ERROR(KillAClient());
      const absl::Time next_kill = absl::Now() + kKillInterval;
      while (!Over() && absl::Now() < next_kill) absl::SleepFor(absl::Milliseconds(20));
      if (Progress() * kReports < reports) continue;
      reports = Progress() * kReports + 1;
      MOED_RETURN_IF_ERROR(Report().status());
    } while (!Over());
    return absl::OkStatus();
  }

  absl::Status KillAClient() {
    ++killed_;
    Process doomed({ProgramPath("moed_soak"), "--doomed_client_of=" + AddressFor(killed_),
                    absl::StrCat("--doomed_seed=", -killed_)});
    const bool busy =
        Eventually([&] { return absl::StrContains(doomed.err(), "busy") || !doomed.Running(); });
    if (busy && doomed.Running()) return absl::OkStatus();
    return absl::DataLossError("a client failed before it could be killed: " + doomed.err());
  }

  absl::StatusOr<v1::GetInfoResponse> Report() const {
    MOED_ASSIGN_OR_RETURN(v1::GetInfoResponse info, observer_.GetInfo());
    absl::PrintF("%7.1f %9d | %8.1f %8.1f %8.1f %8.1f | %8d %8d %8d %8d | %12.1f\n",
                 absl::ToDoubleSeconds(absl::Now() - start_), tally_.calls.load(),
                 StatusField(server_.id(), "VmRSS") / 1024.0,
                 info.device_pool().reserved_bytes() / kMib,
                 info.pinned_pool().reserved_bytes() / kMib,
                 (info.buffers().buffer_bytes() + info.buffers().region_bytes()) / kMib,
                 info.buffers().buffers(), info.buffers().regions(), info.open_exchanges(),
                 StatusField(server_.id(), "Threads"), StatusField(getpid(), "VmRSS") / 1024.0);
    std::fflush(stdout);
    return info;
  }

  absl::Status CheckNothingIsLeft() const {
    const auto is_empty = [&] {
      const absl::StatusOr<v1::GetInfoResponse> info = observer_.GetInfo();
      return info.ok() && info->buffers().buffer_bytes() + info->buffers().region_bytes() +
                                  info->host_bytes() + info->open_exchanges() +
                                  info->running_calls() + info->queued_calls() ==
                              0;
    };
    const bool emptied = Eventually(is_empty);
    MOED_ASSIGN_OR_RETURN(const v1::GetInfoResponse info, Report());
    return emptied ? absl::OkStatus()
                   : absl::DataLossError("the server still holds: " + info.ShortDebugString());
  }

  absl::Status CheckLoadCounter() const {
    MOED_ASSIGN_OR_RETURN(const v1::GetLoadResponse load, observer_.GetLoad());
    const int64_t counted = load.counters().empty() ? 0 : load.counters(0).calls();
    if (counted == tally_.counted) return absl::OkStatus();
    return absl::DataLossError(
        absl::StrCat("the server counted ", counted, " calls, expected ", tally_.counted.load()));
  }

  ServerProcess& server_;
  const Client observer_;
  const int64_t max_calls_ = std::max<int64_t>(absl::GetFlag(FLAGS_calls), 1);
  const absl::Duration max_time_ = absl::Seconds(absl::GetFlag(FLAGS_seconds));
  const absl::Time start_ = absl::Now();
  Tally tally_;
  int killed_ = 0;
  std::atomic<bool> failed_ = false;
  std::mutex mutex_;
  absl::Status failure_;
};

absl::Status RunSoak() {
  const test::Folder folder;
  MOED_ASSIGN_OR_RETURN(
      const auto server,
      ServerProcess::Start(folder.Path("socket"), {"--device", absl::GetFlag(FLAGS_device)}));
  absl::PrintF("%s", server->err());
  const absl::Status status = Soak(*server).Run();
  const int exit_status = server->Stop(SIGTERM);
  if (status.ok() && exit_status == 0) return absl::OkStatus();
  constexpr size_t kLogBytesShown = 2000;
  const std::string log = server->err();
  return absl::DataLossError(absl::StrCat(
      status.message(), "\nThe server exited with ", exit_status, ", and its log ends:\n",
      log.substr(log.size() - std::min(log.size(), kLogBytesShown))));
}

}  // namespace
}  // namespace moed::soak

int main(int argc, char** argv) {
  absl::ParseCommandLine(argc, argv);
  const std::string server = absl::GetFlag(FLAGS_doomed_client_of);
  const absl::Status status =
      server.empty() ? moed::soak::RunSoak() : moed::soak::CallUntilKilled(server);
  if (!status.ok()) absl::FPrintF(stderr, "moed_soak: %s\n", status.message());
  return status.ok() ? 0 : 1;
}
