// The files that protect a server: its certificates and its tokens.
#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace moed::server {

// The strings are paths of files, and empty for none.
struct AccessOptions {
  std::string tls_cert;
  std::string tls_key;
  std::string tls_client_ca;
  std::string token_file;
  bool allow_regions = false;  // over TCP too
  bool insecure = false;
  bool insecure_metrics = false;
};

// In PEM.
struct TlsIdentity {
  std::string chain;
  std::string key;
  std::string client_roots;  // empty unless clients must show a certificate
};

struct Secrets {
  TlsIdentity tls;  // empty without TLS
  std::vector<std::string> tokens;
};

// Reads and checks the files. An error names the flag and the file.
absl::StatusOr<Secrets> LoadSecrets(const AccessOptions& options);

}  // namespace moed::server
