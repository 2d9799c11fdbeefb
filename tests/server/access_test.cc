// TLS, client certificates and tokens, through the program's flags.
#include "moed/server/transport/access.h"

#include <openssl/pem.h>
#include <openssl/x509v3.h>

#include "moed/tests/server/fixture.h"

namespace moed::test {
namespace {

using absl::StatusCode;

// A new key, and a certificate for 127.0.0.1 that the key itself has signed.
struct Identity {
  explicit Identity(const char* name) {
    const std::shared_ptr<EVP_PKEY> pair(EVP_EC_gen("P-256"), EVP_PKEY_free);
    const std::shared_ptr<X509> made(X509_new(), X509_free);
    X509_set_version(made.get(), X509_VERSION_3);
    X509_NAME_add_entry_by_txt(X509_get_subject_name(made.get()), "CN", MBSTRING_ASC,
                               reinterpret_cast<const unsigned char*>(name), -1, -1, 0);
    X509_set_issuer_name(made.get(), X509_get_subject_name(made.get()));
    X509_gmtime_adj(X509_getm_notBefore(made.get()), -3600);
    X509_gmtime_adj(X509_getm_notAfter(made.get()), 3600);
    X509_set_pubkey(made.get(), pair.get());
    const std::shared_ptr<X509_EXTENSION> address(
        X509V3_EXT_conf_nid(nullptr, nullptr, NID_subject_alt_name, "IP:127.0.0.1"),
        X509_EXTENSION_free);
    X509_add_ext(made.get(), address.get(), -1);
    X509_sign(made.get(), pair.get(), EVP_sha256());
    certificate = Pem([&](BIO* to) { PEM_write_bio_X509(to, made.get()); });
    key = Pem([&](BIO* to) {
      PEM_write_bio_PrivateKey(to, pair.get(), nullptr, nullptr, 0, nullptr, nullptr);
    });
  }

  static std::string Pem(const std::function<void(BIO*)>& write) {
    const std::shared_ptr<BIO> memory(BIO_new(BIO_s_mem()), BIO_free);
    write(memory.get());
    char* text = nullptr;
    const size_t size = BIO_get_mem_data(memory.get(), &text);
    return {text, size};
  }

  std::string certificate;
  std::string key;
};

std::string AsSavedOnWindows(const std::string& text) {
  std::string saved = "\xEF\xBB\xBF";
  for (const char letter : text) saved += letter == '\n' ? "\r\n" : std::string(1, letter);
  return saved;
}

absl::Status Try(const std::string& address, const ConnectionOptions& options) {
  return SendAndCheck(Connection(address, options), RouteCase(2, 1));
}

ConnectionOptions With(const std::string& authorization) {
  return {.headers = {{"authorization", authorization}}};
}

class Access : public testing::Test {
 protected:
  const Folder folder_;
  const Identity server_{"server"};
  const std::string cert_ = folder_.Write("cert", AsSavedOnWindows(server_.certificate));
  const std::string key_ = folder_.Write("key", AsSavedOnWindows(server_.key));
  const std::string tokens_ =
      folder_.Write("tokens", AsSavedOnWindows("# A note.\nfirst\n\n second \n#old\n"));
};

TEST_F(Access, TlsShutsOutPlainClientsAndThoseWhoTrustAnotherServer) {
  Moed moed({"--device=cpu", kAnyPort, "--tls-cert=" + cert_, "--tls-key=" + key_});
  const std::string address = moed.Address();
  EXPECT_OK(Try(address, {.roots = server_.certificate}));
  EXPECT_EQ(Try(address, {}).code(), StatusCode::kUnavailable);
  EXPECT_EQ(Try(address, {.roots = Identity("other").certificate}).code(),
            StatusCode::kUnavailable);
}

TEST_F(Access, MutualTlsAdmitsOnlyClientsOfItsAuthority) {
  const Identity client("client");
  const Identity stranger("client");
  Moed moed({"--device=cpu", kAnyPort, "--tls-cert=" + cert_, "--tls-key=" + key_,
             "--tls-client-ca=" + folder_.Write("ca", client.certificate)});
  const std::string address = moed.Address();
  EXPECT_OK(Try(address, {server_.certificate, client.certificate, client.key}));
  EXPECT_EQ(Try(address, {server_.certificate}).code(), StatusCode::kUnavailable);
  EXPECT_EQ(Try(address, {server_.certificate, stranger.certificate, stranger.key}).code(),
            StatusCode::kUnavailable);
}

TEST_F(Access, EachCallButHealthNeedsOneOfTheTokens) {
  Moed moed({"--device=cpu", "--listen=127.0.0.1:0,unix:" + folder_.Path("socket"),
             "--token-file=" + tokens_, "--log-level=debug"});
  const Words addresses = moed.Addresses(2);
  ASSERT_EQ(addresses.size(), 2) << moed.Output();
  for (const std::string& address : addresses) {
    EXPECT_OK(Try(address, With("Bearer first")));
    EXPECT_OK(Try(address, With("bearer second")));
    EXPECT_OK(Exchange(Connection(address, With("Bearer first"))).Finish());
    for (const std::string wrong :
         {"first", "Bearer ", "Bearer firs", "Bearer firsts", "Bearer #old"}) {
      EXPECT_TRUE(Fails(Try(address, With(wrong)), StatusCode::kUnauthenticated, "authorization"));
    }
    const Connection stranger(address);
    const google::protobuf::ServiceDescriptor& service =
        *v1::GetInfoRequest::descriptor()->file()->pool()->FindServiceByName("moed.v1.Moe");
    for (int i = 0; i < service.method_count(); ++i) {
      EXPECT_TRUE(Fails(stranger.CallRaw("/moed.v1.Moe/" + service.method(i)->name(), "").status(),
                        StatusCode::kUnauthenticated, "authorization"));
    }
    EXPECT_EQ(Health(stranger), "SERVING");
  }
  EXPECT_FALSE(absl::StrContains(moed.Output(), "firs")) << moed.Output();
}

TEST_F(Access, AFileThatCannotProtectStopsTheServerAndIsNamed) {
  const std::string empty = folder_.Write("empty", "\n");
  const std::string cut = folder_.Write("cut", server_.certificate.substr(0, 200));
  const std::string other_key = folder_.Write("other", Identity("other").key);
  const std::vector<std::pair<Words, std::string>> runs = {
      {{"--tls-cert=" + cert_}, "--tls-key: is missing"},
      {{"--tls-client-ca=" + cert_}, "--tls-cert: is missing"},
      {{"--tls-cert=" + cut, "--tls-key=" + key_}, "--tls-cert: " + cut},
      {{"--tls-cert=" + cert_, "--tls-key=" + cert_}, "--tls-key: " + cert_},
      {{"--tls-cert=" + cert_, "--tls-key=" + other_key}, "--tls-key: " + other_key},
      {{"--tls-cert=" + cert_, "--tls-key=" + key_, "--tls-client-ca=" + empty},
       "--tls-client-ca: " + empty},
      {{"--token-file="}, "--token-file: is empty"},
      {{"--token-file=" + empty}, "--token-file: " + empty},
      {{"--token-file=" + cert_}, "--token-file: " + cert_},
      {{"--token-file=" + folder_.Path("missing")}, "--token-file: " + folder_.Path("missing")}};
  for (auto [flags, error] : runs) {
    flags.insert(flags.end(), {"--device=cpu", kAnyPort});
    EXPECT_TRUE(Moed(flags).Exits(1, error));
  }
}

TEST_F(Access, AnAddressBeyondLoopbackGetsAWarningUnlessItIsProtected) {
  const auto warning = [](const server::AccessOptions& options, const std::string& address) {
    return server::Access::Load(options).value().WarningFor(address);
  };
  for (const std::string address : {"127.0.0.1:1", "127.8.0.1:1", "localhost:1", "[::1]:1"}) {
    EXPECT_EQ(warning({}, address), "");
  }
  for (const std::string address : {"0.0.0.0:1", "[::]:1", "node:1"}) {
    EXPECT_TRUE(absl::StrContains(warning({}, address), address + " is open to anyone"));
    EXPECT_TRUE(absl::StrContains(warning({cert_, key_}, address), "is open to anyone"));
    EXPECT_TRUE(absl::StrContains(warning({.token_file = tokens_}, address), "overheard"));
    EXPECT_EQ(warning({cert_, key_, cert_}, address), "");
    EXPECT_EQ(warning({cert_, key_, "", tokens_}, address), "");
  }
  EXPECT_TRUE(Moed({"--device=cpu", "--listen=0.0.0.0:0", "--token-file=" + tokens_})
                  .Says("is open without TLS"));
}

}  // namespace
}  // namespace moed::test
