#include "moed/tests/support/process.h"

#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <chrono>
#include <csignal>
#include <cstdlib>
#include <filesystem>
#include <thread>

#include "moed/models/read_file.h"

namespace moed::test {
namespace {

std::string ContentOf(int file) {
  return ReadFile("/proc/self/fd/" + std::to_string(file)).value_or("");
}

// From the whole lines of a log, be they text or JSON.
std::vector<std::string> Announced(const std::string& log) {
  const std::string words = "listening on ";
  std::vector<std::string> addresses;
  for (size_t found = log.find(words); found != std::string::npos;) {
    const size_t begin = found + words.size();
    const size_t end = log.find_first_of("\"\n", begin);
    if (end == std::string::npos) break;
    addresses.push_back(log.substr(begin, end - begin));
    found = log.find(words, end);
  }
  return addresses;
}

}  // namespace

std::string ProgramPath(const std::string& name) {
  return std::filesystem::read_symlink("/proc/self/exe").parent_path() / name;
}

std::string SourcePath(const std::string& relative) {
  const char* root = std::getenv("MOED_SOURCE_DIR");
  return std::filesystem::path(root != nullptr ? root : MOED_SOURCE_DIR) / relative;
}

bool Eventually(absl::FunctionRef<bool()> condition) {
  const auto end = std::chrono::steady_clock::now() + std::chrono::seconds(60);
  while (!condition()) {
    if (std::chrono::steady_clock::now() > end) return false;
    std::this_thread::sleep_for(std::chrono::milliseconds(5));
  }
  return true;
}

int64_t StatusField(pid_t process, const std::string& name) {
  const std::string text = ReadFile("/proc/" + std::to_string(process) + "/status").value_or("");
  const size_t found = text.find(name + ":");
  return found == std::string::npos ? 0 : std::stoll(text.substr(found + name.size() + 1));
}

Process::Process(std::vector<std::string> arguments)
    : out_(memfd_create("out", MFD_CLOEXEC)), err_(memfd_create("err", MFD_CLOEXEC)) {
  std::vector<char*> argv(arguments.size() + 1);
  for (size_t i = 0; i < arguments.size(); ++i) argv[i] = arguments[i].data();
  id_ = _Fork();  // without fork's handlers, which other threads' libraries may have set
  if (id_ < 0) status_ = -1;
  if (id_ != 0) return;
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  dup2(out_, STDOUT_FILENO);
  dup2(err_, STDERR_FILENO);
  execvp(argv[0], argv.data());
  _exit(127);
}

Process::~Process() {
  Stop(SIGKILL);
  close(out_);
  close(err_);
}

bool Process::Running() {
  Reap(WNOHANG);
  return !status_.has_value();
}

int Process::Wait() {
  while (!status_.has_value()) Reap(0);
  return *status_;
}

void Process::Signal(int signal) {
  if (Running()) kill(id_, signal);
}

int Process::Stop(int signal) {
  Signal(signal);
  return Wait();
}

void Process::Pause() {
  siginfo_t stopped = {};
  if (Running() && kill(id_, SIGSTOP) == 0) waitid(P_PID, id_, &stopped, WSTOPPED);
}

void Process::Resume() { Signal(SIGCONT); }

std::string Process::out() const { return ContentOf(out_); }
std::string Process::err() const { return ContentOf(err_); }

void Process::Reap(int options) {
  int status = 0;
  if (status_.has_value() || waitpid(id_, &status, options) != id_) return;
  status_ = WIFEXITED(status) ? WEXITSTATUS(status) : -1;
}

absl::StatusOr<std::unique_ptr<ServerProcess>> ServerProcess::Start(
    const std::string& socket_path, std::vector<std::string> flags) {
  flags.insert(flags.begin(),
               {ProgramPath("moed"), "--device=cpu", "--listen=127.0.0.1:0,unix:" + socket_path});
  auto server = std::make_unique<ServerProcess>(std::move(flags));
  const std::vector<std::string> addresses = server->Addresses(2);
  if (addresses.size() < 2) return absl::UnavailableError("moed did not start: " + server->err());
  for (const std::string& address : addresses) {
    (address.starts_with("unix:") ? server->unix_address_ : server->tcp_address_) = address;
  }
  return server;
}

std::vector<std::string> ServerProcess::Addresses(size_t count) {
  Eventually([&] { return Announced(err()).size() >= count || !Running(); });
  return Announced(err());
}

}  // namespace moed::test
