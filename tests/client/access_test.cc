#include "absl/strings/str_replace.h"
#include "moed/models/read_file.h"
#include "moed/tests/client/requests.h"

namespace moed::client_tests {
namespace {

using absl::StatusCode;

// Writes NAME.pem and NAME.key: a certificate for `host` that is its own authority.
void MakeCertificate(const Scratch& scratch, const std::string& name, const std::string& host) {
  ASSERT_TRUE(Succeeded(
      RunProgram({"openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256",
                  "-nodes", "-subj", "/CN=" + name, "-addext", "subjectAltName=DNS:" + host, "-out",
                  scratch.Path(name + ".pem"), "-keyout", scratch.Path(name + ".key")})));
}

// As Notepad saves it.
std::string WindowsCopy(const Scratch& scratch, const std::string& name) {
  const std::string text = Value(ReadFile(scratch.Path(name)));
  return scratch.Write("windows-" + name,
                       "\xEF\xBB\xBF" + absl::StrReplaceAll(text, {{"\n", "\r\n"}}));
}

TEST(Access, MutualTlsAdmitsOnlyTheRightCertificates) {
  const Scratch scratch;
  ASSERT_NO_FATAL_FAILURE(MakeCertificate(scratch, "server", "moed.test"));
  ASSERT_NO_FATAL_FAILURE(MakeCertificate(scratch, "client", "client.test"));
  const auto server = Value(ServerProcess::Start(
      scratch.Path("socket"),
      {"--tls-cert", scratch.Path("server.pem"), "--tls-key", scratch.Path("server.key"),
       "--tls-client-ca", scratch.Path("client.pem")}));
  ASSERT_NE(server, nullptr);
  const ClientOptions right = {.tls_ca = WindowsCopy(scratch, "server.pem"),
                               .tls_cert = WindowsCopy(scratch, "client.pem"),
                               .tls_key = WindowsCopy(scratch, "client.key"),
                               .tls_server_name = "moed.test"};
  const std::string x = Noise(2 << 20);
  for (const std::string& address : {server->tcp_address(), server->unix_address()}) {
    EXPECT_TRUE(Value(Client(address, right).SortChunks(Swap(x))).y().data() == Swapped(x));
    EXPECT_EQ(Stream(Client(address, right)).Ping(), absl::OkStatus());
  }
  EXPECT_TRUE(Succeeded(RunMoectl({"health", "--server", server->tcp_address(), "--tls-ca",
                                   right.tls_ca, "--tls-cert", right.tls_cert, "--tls-key",
                                   right.tls_key, "--tls-server-name=moed.test"})));

  std::vector<ClientOptions> wrong(4, right);
  wrong[0].tls_cert = wrong[0].tls_key = "";
  wrong[1].tls_ca = scratch.Path("client.pem");
  wrong[2].tls_server_name = "other.test";
  wrong[3].tls_key = scratch.Path("server.key");
  for (const ClientOptions& options : wrong) {
    EXPECT_TRUE(HasError(Client(server->tcp_address(), options).GetInfo().status(),
                         StatusCode::kUnavailable, "TLS with " + options.tls_ca));
  }
  EXPECT_EQ(Client(server->tcp_address()).GetInfo().status().code(), StatusCode::kUnavailable);
}

TEST(Access, ATokenIsSentAndReadAgainWhenItIsRefused) {
  const Scratch scratch;
  const auto server = Value(ServerProcess::Start(
      scratch.Path("socket"), {"--token-file", scratch.Write("tokens", "first\nsecond\n")}));
  ASSERT_NE(server, nullptr);
  EXPECT_EQ(Client(server->tcp_address()).CheckHealth(), absl::OkStatus());
  EXPECT_EQ(Client(server->tcp_address()).GetInfo().status().code(), StatusCode::kUnauthenticated);

  const Client client(server->tcp_address(), {.token_file = scratch.Write("token", "expired")});
  Stream stream(client);
  EXPECT_EQ(client.GetInfo().status().code(), StatusCode::kUnauthenticated);
  EXPECT_EQ(stream.Ping().code(), StatusCode::kUnauthenticated);
  scratch.Write("token", "\xEF\xBB\xBF# renewed\r\n\r\n second \r\n");
  EXPECT_EQ(client.GetInfo().status(), absl::OkStatus());
  EXPECT_EQ(stream.Ping(), absl::OkStatus());
  EXPECT_TRUE(Succeeded(RunMoectl(
      {"info", "--server", server->unix_address(), "--token-file", scratch.Path("token")})));
}

}  // namespace
}  // namespace moed::client_tests
