#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"

namespace moed::server {

// An amount that holders share, and that none of them waits for. Safe from any thread.
class Quota {
 public:
  struct GiveBack {
    uint64_t amount;
    void operator()(Quota* quota) const { quota->used_ -= amount; }
  };
  using Share = std::unique_ptr<Quota, GiveBack>;

  // `name` is that of the limit in GetInfo.
  Quota(const char* name, uint64_t limit) : name_(name), limit_(limit) {}

  // The error blames `field`.
  absl::StatusOr<Share> Take(std::string_view field, uint64_t amount) {
    uint64_t used = used_;
    while (amount <= limit_ - used) {
      if (used_.compare_exchange_weak(used, used + amount)) return Share(this, GiveBack{amount});
    }
    if (amount <= limit_) ++shortages_;
    return absl::ResourceExhaustedError(absl::StrCat(std::string(field), ": needs ", amount,
                                                     ", but ", limit_ - used, " are left of ",
                                                     name_, " (", limit_, ")"));
  }

  uint64_t limit() const { return limit_; }
  uint64_t used() const { return used_; }
  // Counts the refusals that other holders caused.
  uint64_t shortages() const { return shortages_; }

 private:
  const char* const name_;
  const uint64_t limit_;
  std::atomic<uint64_t> used_ = 0;
  std::atomic<uint64_t> shortages_ = 0;
};

inline absl::Status HostIsFull() {
  return absl::ResourceExhaustedError("memory: the host has no more");
}

}  // namespace moed::server
