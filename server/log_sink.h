#pragma once

#include <spdlog/sinks/base_sink.h>

#include <atomic>
#include <chrono>
#include <cstdint>
#include <mutex>
#include <string_view>

namespace moed::server {

// Standard error, for a reader that may stop reading. It then drops lines instead of waiting.
class LogSink final : public spdlog::sinks::base_sink<std::mutex> {
 public:
  // Returns and resets the count of dropped lines, but only when the log has room for a line about
  // them. Otherwise it returns 0.
  uint64_t TakeDropped();
  // Writes text such as a progress bar. If it is dropped, that is not counted.
  void Show(std::string_view text);

 private:
  void sink_it_(const spdlog::details::log_msg& message) override;
  void flush_() override {}
  bool WriteAll(std::string_view text);
  bool AwaitRoom();

  std::atomic<uint64_t> dropped_ = 0;
  bool inside_line_ = false;
  std::chrono::steady_clock::time_point next_wait_;
};

}  // namespace moed::server
