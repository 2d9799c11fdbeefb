#include "moed/server/log.h"

#include <spdlog/logger.h>
#include <unistd.h>

#include <array>
#include <chrono>
#include <nlohmann/json.hpp>

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "moed/server/log_sink.h"

namespace moed::server {
namespace {

constexpr const char* kEraseLine = "\033[K";

spdlog::level::level_enum ToSpdlog(LogLevel level) {
  constexpr std::array kLevels = {spdlog::level::debug, spdlog::level::info, spdlog::level::warn,
                                  spdlog::level::err};
  return kLevels.at(static_cast<size_t>(level));
}

std::string AsText(const std::string& text, Log::Details details) {
  std::string line = absl::CHexEscape(text);
  for (const auto& [name, value] : details) {
    absl::StrAppend(&line, " ", name, "=", absl::CHexEscape(value));
  }
  return line;
}

// Bytes that are not UTF-8 become U+FFFD.
std::string AsJson(LogLevel level, const std::string& text, Log::Details details) {
  nlohmann::ordered_json line = {
      {"time", absl::FormatTime("%Y-%m-%dT%H:%M:%E3SZ", absl::Now(), absl::UTCTimeZone())},
      {"level", spdlog::level::to_string_view(ToSpdlog(level)).data()},
      {"message", text}};
  for (const auto& [name, value] : details) line[name] = value;
  return line.dump(-1, ' ', /*ensure_ascii=*/true, nlohmann::json::error_handler_t::replace);
}

}  // namespace

Log::Log(LogLevel least, LogFormat format)
    : least_(least),
      format_(format),
      on_terminal_(format == LogFormat::kText && isatty(STDERR_FILENO) == 1),
      sink_(std::make_shared<LogSink>()),
      logger_(std::make_shared<spdlog::logger>("moed", sink_)) {
  logger_->set_level(spdlog::level::debug);  // Write filters
  logger_->set_pattern(format == LogFormat::kJson ? "%v"
                                                  : absl::StrCat(on_terminal_ ? kEraseLine : "",
                                                                 "%Y-%m-%dT%H:%M:%S.%eZ %l %v"),
                       spdlog::pattern_time_type::utc);
}

void Log::Write(LogLevel level, const std::string& text, Details details) const {
  if (!Shows(level)) return;
  if (const uint64_t dropped = sink_->TakeDropped(); dropped > 0) {
    Emit(LogLevel::kWarning, absl::StrCat("dropped ", dropped, " lines that nobody read"), {});
  }
  Emit(level, text, details);
}

void Log::Emit(LogLevel level, const std::string& text, Details details) const {
  const std::string line =
      format_ == LogFormat::kJson ? AsJson(level, text, details) : AsText(text, details);
  logger_->log(ToSpdlog(level), spdlog::string_view_t(line));
}

void Log::ShowOnTerminal(const std::string& text) const {
  if (!on_terminal_ || !Shows(LogLevel::kInfo)) return;
  sink_->Show(absl::StrCat(kEraseLine, text, "\r"));
}

bool RateLimit::Allows() {
  const int64_t now = std::chrono::steady_clock::now().time_since_epoch() / std::chrono::seconds(1);
  if (second_.exchange(now) != now) count_ = 0;
  return count_++ < per_second_;
}

}  // namespace moed::server
