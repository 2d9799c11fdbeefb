#include "moed/server/loading.h"

#include <chrono>
#include <string>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "moed/server/runtime/layers/fit.h"

namespace moed::server {
namespace {

class LoadingReport {
 public:
  explicit LoadingReport(const Log& log) : log_(log) {}

  void Update(uint64_t done, uint64_t total) {
    const Clock::time_point now = Clock::now();
    if (now < next_bar_ || done == 0) return;
    next_bar_ = now + kBarInterval;
    const double part = static_cast<double>(done) / static_cast<double>(total);
    const std::string figures = absl::StrFormat("%.0f%% of %s, %.0f s left", 100 * part,
                                                InUnits(total), Seconds() * (1 - part) / part);
    if (now >= next_line_) {
      next_line_ = now + kLineInterval;
      log_.Write(LogLevel::kInfo, "loading: " + figures);
    }
    std::string bar(static_cast<size_t>(part * kBarWidth), '#');
    bar.resize(kBarWidth, '.');
    log_.ShowOnTerminal(absl::StrCat("[", bar, "] ", figures));
  }

  double Seconds() const { return std::chrono::duration<double>(Clock::now() - start_).count(); }

 private:
  static constexpr std::chrono::milliseconds kBarInterval{100};
  static constexpr std::chrono::seconds kLineInterval{5};
  static constexpr int kBarWidth = 30;

  const Log& log_;
  const Clock::time_point start_ = Clock::now();
  Clock::time_point next_bar_ = start_;
  Clock::time_point next_line_ = start_ + std::chrono::seconds(1);
};

}  // namespace

absl::Status LoadWithProgress(ServedModel& model, Runtime& runtime, const Log& log,
                              const std::stop_token& stop) {
  const std::string what = absl::StrCat(model.Describe(), " of ", model.checkpoint().model_type(),
                                        " (", InUnits(model.residents().bytes), ")");
  log.Write(LogLevel::kInfo, absl::StrCat("loading ", what, " from ", model.checkpoint().folder()));
  LoadingReport report(log);
  absl::Status status = model.Load(runtime, [&](uint64_t done, uint64_t total) {
    if (stop.stop_requested()) return absl::CancelledError("the server is stopping");
    report.Update(done, total);
    return absl::OkStatus();
  });
  log.ShowOnTerminal("");
  if (status.ok()) {
    log.Write(LogLevel::kInfo, absl::StrFormat("loaded %s in %.1f s", what, report.Seconds()),
              {{"fingerprint", model.fingerprint()}});
  }
  return status;
}

}  // namespace moed::server
