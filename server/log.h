#pragma once

#include <atomic>
#include <cstdint>
#include <initializer_list>
#include <memory>
#include <string>
#include <utility>

namespace spdlog {
class logger;
}  // namespace spdlog

namespace moed::server {

enum class LogLevel : uint8_t { kDebug, kInfo, kWarning, kError };
enum class LogFormat : uint8_t { kText, kJson };

class LogSink;

// Lines on standard error, which never wait long for a reader. Safe from any thread; copies share
// one sink.
class Log {
 public:
  using Details = std::initializer_list<std::pair<const char*, std::string>>;

  explicit Log(LogLevel least, LogFormat format = LogFormat::kText);

  bool Shows(LogLevel level) const { return level >= least_; }
  // Escapes control characters, so that no client's text can forge a line.
  void Write(LogLevel level, const std::string& text, Details details = {}) const;
  // Where the log goes to a terminal, shows this text of the server's own below its last line,
  // until the next text or line replaces it.
  void ShowOnTerminal(const std::string& text) const;

 private:
  void Emit(LogLevel level, const std::string& text, Details details) const;

  LogLevel least_;
  LogFormat format_;
  bool on_terminal_;
  std::shared_ptr<LogSink> sink_;
  std::shared_ptr<spdlog::logger> logger_;
};

// For lines that a client can cause. Safe from any thread.
class RateLimit {
 public:
  explicit RateLimit(int per_second) : per_second_(per_second) {}

  bool Allows();

 private:
  const int per_second_;
  std::atomic<int64_t> second_ = 0;
  std::atomic<int> count_ = 0;
};

}  // namespace moed::server
