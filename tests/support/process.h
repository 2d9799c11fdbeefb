#pragma once

#include <sys/types.h>

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"

namespace moed::test {

// A program that was built beside this one.
std::string ProgramPath(const std::string& name);
// Under $MOED_SOURCE_DIR, or else the tree that the tests were built from.
std::string SourcePath(const std::string& relative);

// Polls until the condition holds, or gives up after a time that only a fault can explain.
bool Eventually(absl::FunctionRef<bool()> condition);

// A number in /proc/PID/status, such as "VmRSS" in KiB.
int64_t StatusField(pid_t process, const std::string& name);

// A child, which is killed when this is destroyed or the thread that started it ends.
class Process {
 public:
  // The program is looked up in PATH unless its name has a slash.
  explicit Process(std::vector<std::string> arguments);
  Process(const Process&) = delete;
  Process& operator=(const Process&) = delete;
  ~Process();

  pid_t id() const { return id_; }
  bool Running();
  // The exit status, or -1 when the program did not exit by itself.
  int Wait();
  void Signal(int signal);
  // Sends the signal and waits.
  int Stop(int signal);
  // Returns when all of its threads stand still.
  void Pause();
  void Resume();

  // What it has written so far.
  std::string out() const;
  std::string err() const;

 private:
  void Reap(int options);

  int out_;
  int err_;
  pid_t id_;
  std::optional<int> status_;
};

class ServerProcess : public Process {
 public:
  // moed, on a Unix socket and on a loopback port of its own. Returns when it listens.
  static absl::StatusOr<std::unique_ptr<ServerProcess>> Start(const std::string& socket_path,
                                                              std::vector<std::string> flags = {});
  using Process::Process;

  // Waits until it has logged that many, or exits.
  std::vector<std::string> Addresses(size_t count);

  const std::string& tcp_address() const { return tcp_address_; }
  const std::string& unix_address() const { return unix_address_; }

 private:
  std::string tcp_address_;
  std::string unix_address_;
};

}  // namespace moed::test
