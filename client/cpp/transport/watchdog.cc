#include "moed/client/cpp/transport/watchdog.h"

#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"

namespace moed::transport {
namespace {

// Most calls are far quicker, and so cause no health check.
constexpr absl::Duration kSuspiciousWait = absl::Milliseconds(250);

}  // namespace

absl::Status Watchdog::Guard(const Terms& terms, absl::FunctionRef<bool()> may_leave,
                             absl::FunctionRef<absl::Status(const Terms&)> attempt) {
  std::stop_source stop;
  const std::stop_callback pass_on(terms.stop, [&] { stop.request_stop(); });
  Terms guarded = terms;
  guarded.stop = stop.get_token();

  std::unique_lock lock(mutex_);
  const auto wait = waits_.insert(waits_.end(), {absl::Now(), may_leave, stop});
  if (!std::exchange(check_is_due_, true)) thread_.Post([this] { Check(); }, kSuspiciousWait);
  lock.unlock();
  absl::Status status = attempt(guarded);
  lock.lock();
  waits_.erase(wait);

  if (!absl::IsCancelled(status) || terms.stop.stop_requested()) return status;
  return absl::UnavailableError(
      absl::StrCat(endpoint_.address(), " has answered no health check for ",
                   absl::FormatDuration(endpoint_.options().connect_timeout)));
}

void Watchdog::Check() {
  std::unique_lock lock(mutex_);
  if (!waits_.empty() && absl::Now() - waits_.front().start >= kSuspiciousWait) {
    lock.unlock();
    const Terms terms = TermsWithin(endpoint_.options().connect_timeout, closing_.get_token());
    // A server that refuses the check may be draining, and will still answer its calls.
    const bool frozen = absl::IsDeadlineExceeded(endpoint_.CheckHealth(terms));
    lock.lock();
    for (Wait& wait : waits_) {
      if (frozen && wait.may_leave()) wait.stop.request_stop();
    }
  }
  check_is_due_ = !waits_.empty();
  if (check_is_due_) thread_.Post([this] { Check(); }, kSuspiciousWait);
}

}  // namespace moed::transport
