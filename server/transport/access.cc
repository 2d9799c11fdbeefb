#include "moed/server/transport/access.h"

#include <openssl/crypto.h>
#include <unistd.h>

#include <algorithm>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "moed/kernels/core/status_macros.h"
#include "moed/server/transport/address.h"
#include "moed/server/transport/connections.h"

namespace moed::server {

absl::Status CheckMayListen(const AccessOptions& options, const std::string& address) {
  const bool encrypts = !options.tls_cert.empty();
  const bool authenticates = !options.token_file.empty() || !options.tls_client_ca.empty();
  if (IsLoopback(address) || (encrypts && authenticates) || options.insecure) {
    return absl::OkStatus();
  }
  return absl::FailedPreconditionError(absl::StrCat(
      "--listen: ", address, " is open to other hosts, so pass ",
      encrypts ? "" : "--tls-cert and --tls-key", encrypts || authenticates ? "" : " with ",
      authenticates ? "" : "--token-file or --tls-client-ca", ", or else --insecure"));
}

absl::Status CheckMayServeMetrics(const AccessOptions& options, const std::string& address) {
  if (IsLoopback(address) || options.insecure || options.insecure_metrics) return absl::OkStatus();
  return absl::FailedPreconditionError(
      absl::StrCat("--metrics-listen: ", address,
                   " is open to other hosts, and metrics have neither TLS nor tokens, so pass "
                   "--insecure-metrics"));
}

absl::Status Access::Load() {
  MOED_ASSIGN_OR_RETURN(Secrets secrets, LoadSecrets(options_));
  const std::lock_guard lock(mutex_);
  secrets_ = std::make_shared<Secrets>(std::move(secrets));
  return absl::OkStatus();
}

std::shared_ptr<const Secrets> Access::secrets() const {
  const std::lock_guard lock(mutex_);
  return secrets_;
}

absl::Status Access::CheckToken(std::string_view authorization) const {
  if (!needs_token()) return absl::OkStatus();
  constexpr absl::string_view kScheme = "Bearer ";
  const absl::string_view header(authorization.data(), authorization.size());
  if (!absl::StartsWithIgnoreCase(header, kScheme)) {
    return absl::UnauthenticatedError("authorization: this server needs \"Bearer TOKEN\"");
  }
  const absl::string_view given = absl::StripAsciiWhitespace(header.substr(kScheme.size()));
  const auto matches = [&](const std::string& token) {
    return token.size() == given.size() &&
           CRYPTO_memcmp(token.data(), given.data(), token.size()) == 0;
  };
  if (std::ranges::any_of(secrets()->tokens, matches)) return absl::OkStatus();
  return absl::UnauthenticatedError("authorization: the token is not one of this server's");
}

absl::StatusOr<uid_t> Access::RegionUser(const std::string& peer) const {
  if (const std::optional<uid_t> user = UserOfUnixPeer(peer)) return *user;
  if (options_.allow_regions) return geteuid();  // TCP does not say who calls
  return absl::PermissionDeniedError(
      "region: needs a Unix socket, or a server that was started with --allow-regions");
}

}  // namespace moed::server
