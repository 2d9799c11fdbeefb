#include "moed/client/cpp/transport/credentials.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "moed/kernels/core/status_macros.h"
#include "moed/models/read_file.h"

namespace moed::transport {
namespace {

absl::StatusOr<std::string> ReadText(const std::string& path) {
  const absl::StatusOr<std::string> content = ReadFile(path, /*max_mib=*/4);
  // NOT_FOUND and the like would be taken for a server's answer.
  if (!content.ok()) return absl::InvalidArgumentError(content.status().message());
  return std::string(absl::StripPrefix(*content, "\xEF\xBB\xBF"));
}

// `label` ends the lines around a block, such as "PRIVATE KEY" for "EC PRIVATE KEY".
absl::StatusOr<std::string> ReadPem(const std::string& path, const std::string& label) {
  if (path.empty()) return "";
  MOED_ASSIGN_OR_RETURN(std::string text, ReadText(path));
  const std::vector<absl::string_view> parts = absl::StrSplit(text, label + "-----");
  if (parts.size() == 1 || parts.size() % 2 == 0) {
    return absl::InvalidArgumentError(absl::StrCat(path, ": holds no whole PEM ", label, " block"));
  }
  if (absl::StrContains(text, "ENCRYPTED PRIVATE KEY") || absl::StrContains(text, ",ENCRYPTED")) {
    return absl::InvalidArgumentError(path + ": is encrypted, expected a key without a password");
  }
  return text;
}

absl::StatusOr<std::string> ReadToken(const std::string& path) {
  if (path.empty()) return "";
  MOED_ASSIGN_OR_RETURN(const std::string text, ReadText(path));
  for (const absl::string_view line : absl::StrSplit(text, absl::ByAnyChar("\r\n"))) {
    const absl::string_view token = absl::StripAsciiWhitespace(line);
    if (token.empty() || token.front() == '#') continue;
    if (std::ranges::all_of(token, absl::ascii_isgraph)) return std::string(token);
    return absl::InvalidArgumentError(path + ": its first token is not one word of ASCII");
  }
  return absl::InvalidArgumentError(path + ": holds no token");
}

}  // namespace

absl::StatusOr<Credentials> ReadCredentials(const ClientOptions& options) {
  if (options.tls_cert.empty() != options.tls_key.empty()) {
    return absl::InvalidArgumentError(absl::StrCat(
        options.tls_cert, options.tls_key, ": a client certificate and its key go together"));
  }
  Credentials read;
  read.tls = !(options.tls_ca + options.tls_cert + options.tls_server_name).empty();
  MOED_ASSIGN_OR_RETURN(read.ca, ReadPem(options.tls_ca, "CERTIFICATE"));
  MOED_ASSIGN_OR_RETURN(read.cert, ReadPem(options.tls_cert, "CERTIFICATE"));
  MOED_ASSIGN_OR_RETURN(read.key, ReadPem(options.tls_key, "PRIVATE KEY"));
  MOED_ASSIGN_OR_RETURN(read.token, ReadToken(options.token_file));
  return read;
}

bool IsPrintableAscii(std::string_view text) {
  return std::ranges::all_of(text, absl::ascii_isprint);
}

}  // namespace moed::transport
