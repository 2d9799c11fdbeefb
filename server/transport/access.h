// Who may connect, call, and share memory.
#pragma once

#include <sys/types.h>

#include <memory>
#include <mutex>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "moed/server/transport/secrets.h"

namespace moed::server {

// These refuse a HOST:PORT beyond loopback that the options would leave unprotected.
absl::Status CheckMayListen(const AccessOptions& options, const std::string& address);
absl::Status CheckMayServeMetrics(const AccessOptions& options, const std::string& address);

// Safe from any thread.
class Access {
 public:
  explicit Access(AccessOptions options) : options_(std::move(options)) {}

  // Reads the files. Call it before any other method. After a failure, nothing has changed.
  absl::Status Load();
  std::shared_ptr<const Secrets> secrets() const;

  bool needs_token() const { return !options_.token_file.empty(); }
  // `authorization` is the header's value.
  absl::Status CheckToken(std::string_view authorization) const;
  // The user whose memory this peer may import, or why it may use no regions.
  absl::StatusOr<uid_t> RegionUser(const std::string& peer) const;

 private:
  const AccessOptions options_;
  mutable std::mutex mutex_;
  std::shared_ptr<const Secrets> secrets_;
};

}  // namespace moed::server
