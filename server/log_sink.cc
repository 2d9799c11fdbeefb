#include "moed/server/log_sink.h"

#include <poll.h>
#include <unistd.h>

#include <climits>

namespace moed::server {
namespace {

bool LogHasRoom(int patience_milliseconds) {
  pollfd output{.fd = STDERR_FILENO, .events = POLLOUT};
  return poll(&output, 1, patience_milliseconds) == 1 && output.revents == POLLOUT;
}

}  // namespace

uint64_t LogSink::TakeDropped() { return dropped_ > 0 && LogHasRoom(0) ? dropped_.exchange(0) : 0; }

void LogSink::Show(std::string_view text) {
  const std::lock_guard lock(mutex_);
  WriteAll(text);
  inside_line_ = false;
}

void LogSink::sink_it_(const spdlog::details::log_msg& message) {
  spdlog::memory_buf_t line;
  if (inside_line_) line.push_back('\n');
  formatter_->format(message, line);
  if (!WriteAll({line.data(), line.size()})) ++dropped_;
}

// This writes PIPE_BUF bytes at a time, which a pipe with any room takes without blocking. Setting
// O_NONBLOCK instead would also affect the other processes that share the pipe.
bool LogSink::WriteAll(std::string_view text) {
  while (!text.empty() && AwaitRoom()) {
    const std::string_view part = text.substr(0, PIPE_BUF);
    const ssize_t written = write(STDERR_FILENO, part.data(), part.size());
    if (written <= 0) break;
    inside_line_ = part[written - 1] != '\n';
    text.remove_prefix(written);
  }
  return text.empty();
}

// A short wait keeps lines for a reader that is briefly late. Waits are spaced out, so that a slow
// reader can take at most a twentieth of the server's time.
bool LogSink::AwaitRoom() {
  constexpr int kPatienceMilliseconds = 50;
  constexpr int kTimeForEachWait = 20;
  if (LogHasRoom(0)) return true;
  const auto start = std::chrono::steady_clock::now();
  if (start < next_wait_) return false;
  const bool has_room = LogHasRoom(kPatienceMilliseconds);
  next_wait_ = start + kTimeForEachWait * (std::chrono::steady_clock::now() - start);
  return has_room;
}

}  // namespace moed::server
