#include "moed/server/program.h"

#include <malloc.h>
#include <sys/resource.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <future>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/synchronization/mutex.h"
#include "moed/common/grpc_versions.h"
#include "moed/kernels/core/status_macros.h"
#include "moed/server/self_test.h"
#include "moed/server/server.h"
#include "moed/server/transport/grpc_setup.h"
#include "moed/server/version.h"

namespace moed::server {
namespace {

void TuneProcess() {
  // Debian's abseil detects deadlocks by default, which takes a global lock each time that gRPC
  // takes a lock of its own.
  absl::SetMutexDeadlockDetectionMode(absl::OnDeadlockCycle::kIgnore);
  // By default the pages of each large request go back to the kernel, and fault in again.
  mallopt(M_MMAP_THRESHOLD, 32 << 20);
  mallopt(M_TRIM_THRESHOLD, 64 << 20);
  // Each of malloc's arenas stays as large as it ever was, and by default there are eight for each
  // CPU.
  mallopt(M_ARENA_MAX, 8);
  grpc_versions::ChooseExperiments();
  std::signal(SIGPIPE, SIG_IGN);  // a log reader that leaves must not end the server
  // Each connection and each imported region takes a descriptor.
  if (rlimit files{}; getrlimit(RLIMIT_NOFILE, &files) == 0) {
    files.rlim_cur = files.rlim_max;
    setrlimit(RLIMIT_NOFILE, &files);
  }
}

// A call that is stuck on the device would keep the process from ever being restarted.
void StopOrExit(std::unique_ptr<Server> server, std::chrono::seconds drain, const Log& log) {
  constexpr std::chrono::seconds kGrace(20);
  const std::future<void> stopped = std::async(std::launch::async, [&] { server.reset(); });
  if (stopped.wait_for(drain + kGrace) == std::future_status::ready) return;
  log.Write(LogLevel::kError, "stopped, with calls that would not end");
  std::_Exit(EXIT_FAILURE);
}

bool StopSignalIsPending() {
  sigset_t pending;
  sigpending(&pending);
  return sigismember(&pending, SIGTERM) == 1 || sigismember(&pending, SIGINT) == 1;
}

// Checking a large checkpoint on a slow disk takes minutes and cannot be interrupted, so a stop
// signal during it exits at once. A server that has `failed` sends that signal to itself, and must
// not exit with success.
absl::StatusOr<std::unique_ptr<Server>> StartOrExit(const ServerOptions& options,
                                                    std::unique_ptr<Device> device,
                                                    const std::atomic<bool>& failed,
                                                    const Log& log) {
  auto started = std::async(std::launch::async, Server::Start, options, std::move(device), log);
  while (started.wait_for(std::chrono::milliseconds(250)) != std::future_status::ready) {
    if (!StopSignalIsPending() || failed) continue;
    log.Write(LogLevel::kInfo, "stopped");
    std::_Exit(EXIT_SUCCESS);
  }
  return started.get();
}

// Threads inherit the mask, so this must come before any is started.
sigset_t BlockSignals() {
  sigset_t signals;
  sigemptyset(&signals);
  sigaddset(&signals, SIGTERM);
  sigaddset(&signals, SIGINT);
  sigaddset(&signals, SIGHUP);
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);
  return signals;
}

void ReloadUntilStopped(const sigset_t& signals, Server& server, const Log& log) {
  for (int signal = 0; sigwait(&signals, &signal) == 0 && signal == SIGHUP;) {
    if (const absl::Status status = server.Reload(); status.ok()) {
      log.Write(LogLevel::kInfo, "reloaded the tokens and certificates");
    } else {
      log.Write(LogLevel::kError,
                absl::StrCat(status.message(), "; keeping the old tokens and certificates"));
    }
  }
}

absl::Status Serve(Flags flags, DeviceOpener open_device, const Log& log) {
  MOED_RETURN_IF_ERROR(CheckAddresses(flags.server));
  const sigset_t signals = BlockSignals();
  TuneProcess();
  AdoptLibraryLogs(log);
  std::atomic<bool> failed = false;
  flags.server.on_failure = [&failed] {
    failed = true;
    kill(getpid(), SIGTERM);
  };

  MOED_ASSIGN_OR_RETURN(std::unique_ptr<Device> device, open_device(flags, log));
  log.Write(LogLevel::kInfo, absl::StrCat("moed ", kVersion, " on ", device->info().name, " (",
                                          device->info().description, ")"));
  MOED_ASSIGN_OR_RETURN(std::unique_ptr<Server> server,
                        StartOrExit(flags.server, std::move(device), failed, log));
  if (!server->metrics_address().empty()) {
    log.Write(LogLevel::kInfo, absl::StrCat("metrics on ", server->metrics_address()));
  }
  for (const std::string& address : server->addresses()) {
    log.Write(LogLevel::kInfo, absl::StrCat("listening on ", address));
  }

  ReloadUntilStopped(signals, *server, log);
  log.Write(LogLevel::kInfo, "stopping");
  StopOrExit(std::move(server), flags.server.drain, log);
  if (failed) return absl::UnavailableError("stopped, because of the error above");
  log.Write(LogLevel::kInfo, "stopped");
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::unique_ptr<Device>> ChooseDevice(const Flags& flags, const Log& log,
                                                     GpuOpener open_gpu) {
  if (flags.device.kind == DeviceChoice::Kind::kCpu) return OpenCpuDevice(flags.threads);
  absl::StatusOr<std::unique_ptr<Device>> gpu = open_gpu(flags.device.index);
  const absl::Status status = gpu.ok() ? ProveKernels(**gpu) : gpu.status();
  if (status.ok()) return gpu;
  if (flags.device.kind == DeviceChoice::Kind::kCuda) {
    return absl::FailedPreconditionError(
        absl::StrCat("--device=cuda:", flags.device.index, ": ", status.message()));
  }
  // On the CPU, a node with a broken GPU would look healthy and answer far more slowly.
  if (!absl::IsNotFound(status)) {
    return absl::FailedPreconditionError(
        absl::StrCat("--device=auto: ", status.message(), "; --device=cpu serves without the GPU"));
  }
  log.Write(LogLevel::kWarning, absl::StrCat(status.message(), "; serving from the CPU"));
  return OpenCpuDevice(flags.threads);
}

absl::StatusOr<std::unique_ptr<Device>> OpenDevice(const Flags& flags, const Log& log) {
  return ChooseDevice(flags, log, OpenCudaDevice);
}

int RunProgram(const std::vector<std::string>& arguments, DeviceOpener open_device) {
  const absl::StatusOr<Flags> flags = ParseFlags(arguments);
  if (flags.ok() && !flags->text_to_print.empty()) {
    std::fputs(flags->text_to_print.c_str(), stdout);
    return EXIT_SUCCESS;
  }
  const Log log = flags.ok() ? Log(flags->log_level, flags->log_format) : Log(LogLevel::kError);
  const absl::Status status = flags.ok() ? Serve(*flags, open_device, log) : flags.status();
  if (status.ok()) return EXIT_SUCCESS;
  log.Write(LogLevel::kError, absl::StrCat(status.message()));
  return EXIT_FAILURE;
}

}  // namespace moed::server
