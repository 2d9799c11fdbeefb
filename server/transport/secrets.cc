#include "moed/server/transport/secrets.h"

#include <openssl/err.h>
#include <openssl/pem.h>
#include <openssl/ssl.h>

#include <algorithm>
#include <memory>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "moed/kernels/core/status_macros.h"
#include "moed/models/read_file.h"

namespace moed::server {
namespace {

// The file that a flag names.
struct FlagFile {
  absl::Status Error(const std::string& what) const {
    return absl::InvalidArgumentError(absl::StrCat(flag, ": ", path, " ", what));
  }

  // Without a byte order mark.
  absl::StatusOr<std::string> Read() const {
    const absl::StatusOr<std::string> text = ReadFile(path, /*max_mib=*/4);
    if (text.ok()) return std::string(absl::StripPrefix(*text, "\xEF\xBB\xBF"));
    return absl::InvalidArgumentError(absl::StrCat(flag, ": ", text.status().message()));
  }

  const char* flag;
  const std::string& path;
};

using Certificates = std::vector<std::shared_ptr<X509>>;

std::shared_ptr<BIO> SourceOf(const std::string& text) {
  return {BIO_new_mem_buf(text.data(), static_cast<int>(text.size())), BIO_free};
}

// Without this callback, OpenSSL would ask for a password on the terminal.
int NoPassword(char* /*password*/, int /*size*/, int /*writing*/, void* /*context*/) { return -1; }

// OpenSSL skips a BEGIN line that is cut short as if it were a comment, so this looks for one.
bool EndsInsideMarker(absl::string_view text) {
  text = absl::StripTrailingAsciiWhitespace(text);
  const absl::string_view line = text.substr(text.rfind('\n') + 1);
  return absl::StartsWith("-----BEGIN CERTIFICATE-----", line);
}

absl::StatusOr<Certificates> ReadCertificates(const FlagFile& file, std::string& text) {
  MOED_ASSIGN_OR_RETURN(text, file.Read());
  const std::shared_ptr<BIO> source = SourceOf(text);
  Certificates all;
  while (X509* const next = PEM_read_bio_X509(source.get(), nullptr, NoPassword, nullptr)) {
    all.emplace_back(next, X509_free);
  }
  if (all.empty()) return file.Error("holds no PEM certificate");
  if (ERR_GET_REASON(ERR_peek_last_error()) != PEM_R_NO_START_LINE || EndsInsideMarker(text)) {
    return file.Error(absl::StrCat("is cut short or damaged after certificate ", all.size()));
  }
  return all;
}

bool HasExpired(const std::shared_ptr<X509>& certificate) {
  return X509_cmp_current_time(X509_get0_notAfter(certificate.get())) <= 0;
}

absl::Status CheckChain(const FlagFile& file, const Certificates& chain) {
  const std::shared_ptr<SSL_CTX> trial(SSL_CTX_new(TLS_server_method()), SSL_CTX_free);
  for (size_t i = 0; i < chain.size(); ++i) {
    const std::string which = absl::StrCat("certificate ", i + 1, " of ", chain.size());
    if (HasExpired(chain[i])) return file.Error("has expired, in " + which);
    if (SSL_CTX_use_certificate(trial.get(), chain[i].get()) != 1) {
      return file.Error("has a key or signature that OpenSSL does not accept, in " + which);
    }
  }
  return absl::OkStatus();
}

// With bad files, gRPC would start and then complete no handshake.
absl::StatusOr<TlsIdentity> LoadTls(const AccessOptions& options) {
  if (options.tls_cert.empty() || options.tls_key.empty()) {
    return absl::InvalidArgumentError(
        absl::StrCat(options.tls_cert.empty() ? "--tls-cert" : "--tls-key",
                     ": is missing, but TLS needs both --tls-cert and --tls-key"));
  }
  const absl::Cleanup forget_errors = [] { ERR_clear_error(); };
  TlsIdentity tls;
  const FlagFile chain_file{"--tls-cert", options.tls_cert};
  MOED_ASSIGN_OR_RETURN(const Certificates chain, ReadCertificates(chain_file, tls.chain));
  MOED_RETURN_IF_ERROR(CheckChain(chain_file, chain));
  const FlagFile key_file{"--tls-key", options.tls_key};
  MOED_ASSIGN_OR_RETURN(tls.key, key_file.Read());
  const std::shared_ptr<EVP_PKEY> key(
      PEM_read_bio_PrivateKey(SourceOf(tls.key).get(), nullptr, NoPassword, nullptr),
      EVP_PKEY_free);
  if (key == nullptr) return key_file.Error("holds no unencrypted PEM private key");
  if (X509_check_private_key(chain[0].get(), key.get()) != 1) {
    return key_file.Error("is not the key of the first certificate in " + options.tls_cert);
  }
  if (!options.tls_client_ca.empty()) {
    const FlagFile roots_file{"--tls-client-ca", options.tls_client_ca};
    MOED_ASSIGN_OR_RETURN(const Certificates roots, ReadCertificates(roots_file, tls.client_roots));
    // One valid authority is enough, since a bundle often keeps an expired one beside its
    // successor.
    if (std::ranges::all_of(roots, HasExpired)) return roots_file.Error("has expired");
  }
  return tls;
}

absl::StatusOr<std::vector<std::string>> LoadTokens(const FlagFile& file) {
  MOED_ASSIGN_OR_RETURN(const std::string text, file.Read());
  std::vector<std::string> tokens;
  int number = 0;
  for (const absl::string_view line : absl::StrSplit(text, '\n')) {
    ++number;
    const absl::string_view token = absl::StripAsciiWhitespace(line);
    if (absl::StartsWith(token, "#")) continue;
    if (!std::ranges::all_of(token, absl::ascii_isgraph)) {
      return file.Error(absl::StrCat("has more than one word of ASCII on line ", number));
    }
    if (!token.empty()) tokens.emplace_back(token);
  }
  if (tokens.empty()) return file.Error("holds no token");
  return tokens;
}

}  // namespace

absl::StatusOr<Secrets> LoadSecrets(const AccessOptions& options) {
  Secrets secrets;
  if (!options.tls_cert.empty() || !options.tls_key.empty() || !options.tls_client_ca.empty()) {
    MOED_ASSIGN_OR_RETURN(secrets.tls, LoadTls(options));
  }
  if (!options.token_file.empty()) {
    MOED_ASSIGN_OR_RETURN(secrets.tokens, LoadTokens({"--token-file", options.token_file}));
  }
  return secrets;
}

}  // namespace moed::server
