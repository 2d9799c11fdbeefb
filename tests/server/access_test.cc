// TLS, client certificates and tokens, through the program's flags.
#include <openssl/pem.h>
#include <openssl/x509v3.h>

#include "moed/server/flags.h"
#include "moed/tests/server/fixture.h"
#include "moed/v1/moe.pb.h"

namespace moed::test {
namespace {

using absl::StatusCode;

// A new key, and a certificate for 127.0.0.1 that the key itself has signed.
struct Identity {
  explicit Identity(const char* name, int seconds_left = 3600) {
    const std::shared_ptr<EVP_PKEY> pair(EVP_EC_gen("P-256"), EVP_PKEY_free);
    const std::shared_ptr<X509> made(X509_new(), X509_free);
    X509_set_version(made.get(), X509_VERSION_3);
    X509_NAME_add_entry_by_txt(X509_get_subject_name(made.get()), "CN", MBSTRING_ASC,
                               reinterpret_cast<const unsigned char*>(name), -1, -1, 0);
    X509_set_issuer_name(made.get(), X509_get_subject_name(made.get()));
    X509_gmtime_adj(X509_getm_notBefore(made.get()), -3600);
    X509_gmtime_adj(X509_getm_notAfter(made.get()), seconds_left);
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
      EXPECT_TRUE(Fails(
          stranger.CallRaw("/moed.v1.Moe/" + std::string(service.method(i)->name()), "").status(),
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
  const std::string issuer = Identity("issuer").certificate;
  const std::string cut_chain = folder_.Write("chain", server_.certificate + issuer.substr(0, 200));
  const std::string cut_marker = folder_.Write("marker", server_.certificate + issuer.substr(0, 9));
  const Identity old("old", /*seconds_left=*/-60);
  const std::string expired = folder_.Write("expired", old.certificate);
  const std::string old_issuer = folder_.Write("issued", server_.certificate + old.certificate);
  const std::vector<std::pair<Words, std::string>> runs = {
      {{"--tls-cert=" + cut_chain, "--tls-key=" + key_}, cut_chain + " is cut short"},
      {{"--tls-cert=" + cut_marker, "--tls-key=" + key_}, cut_marker + " is cut short"},
      {{"--tls-cert=" + cert_, "--tls-key=" + key_, "--tls-client-ca=" + cut_chain},
       "--tls-client-ca: " + cut_chain + " is cut short"},
      {{"--tls-cert=" + expired, "--tls-key=" + folder_.Write("old", old.key)},
       expired + " has expired"},
      {{"--tls-cert=" + old_issuer, "--tls-key=" + key_}, "has expired, in certificate 2"},
      {{"--tls-cert=" + cert_, "--tls-key=" + key_, "--tls-client-ca=" + expired},
       "--tls-client-ca: " + expired + " has expired"},
      {{"--tls-cert=" + cert_}, "--tls-key: is missing"},
      {{"--tls-client-ca=" + cert_}, "--tls-cert: is missing"},
      {{"--tls-cert=" + cut, "--tls-key=" + key_}, "--tls-cert: " + cut},
      {{"--tls-cert=" + cert_, "--tls-key=" + cert_}, "--tls-key: " + cert_},
      {{"--tls-cert=" + cert_, "--tls-key=" + other_key}, "--tls-key: " + other_key},
      {{"--tls-cert=" + cert_, "--tls-key=" + key_, "--tls-client-ca=" + empty},
       "--tls-client-ca: " + empty},
      {{"--token-file="}, "--token-file needs a value"},
      {{"--token-file=" + empty}, "--token-file: " + empty},
      {{"--token-file=" + cert_}, "--token-file: " + cert_},
      {{"--token-file=" + folder_.Path("missing")}, "--token-file: " + folder_.Path("missing")}};
  for (auto [flags, error] : runs) {
    flags.insert(flags.end(), {"--device=cpu", kAnyPort});
    EXPECT_TRUE(Moed(flags).Exits(1, error));
  }
}

TEST_F(Access, AnAddressBeyondLoopbackNeedsProtectionOrInsecure) {
  const auto check = [](const Words& flags) {
    return server::CheckAddresses(server::ParseFlags(flags).value().server);
  };
  const auto refuses = [&](const Words& flags, const std::string& advice) {
    const absl::Status status = check(flags);
    return absl::IsFailedPrecondition(status) && absl::StrContains(status.message(), advice);
  };
  for (const std::string address : {"127.0.0.1:1", "127.8.0.1:1", "localhost:1", "[::1]:1"}) {
    EXPECT_OK(check({"--listen=" + address, "--metrics-listen=" + address}));
  }
  for (const std::string address : {"0.0.0.0:1", "[::]:1", "node:1", "127.0.0.1.example:1"}) {
    const std::string listen = "--listen=127.0.0.1:1," + address;
    const std::string metrics = "--metrics-listen=" + address;
    EXPECT_TRUE(
        refuses({listen}, "--tls-key with --token-file or --tls-client-ca, or else --inse"));
    EXPECT_TRUE(refuses({listen, "--tls-cert=a"}, "pass --token-file or --tls-client-ca, or"));
    EXPECT_TRUE(refuses({listen, "--token-file=a"}, "pass --tls-cert and --tls-key, or"));
    EXPECT_TRUE(refuses({listen, "--insecure-metrics"}, "--listen"));
    EXPECT_TRUE(refuses({metrics, "--tls-cert=a", "--token-file=a"}, "--insecure-metrics"));
    EXPECT_OK(check({listen, "--tls-cert=a", "--token-file=a"}));
    EXPECT_OK(check({listen, "--tls-cert=a", "--tls-client-ca=a", metrics, "--insecure-metrics"}));
    EXPECT_OK(check({listen, metrics, "--insecure"}));
  }
}

TEST_F(Access, SighupReplacesTokensAndCertificatesUnlessTheNewOnesAreBad) {
  Moed moed({"--device=cpu", kAnyPort, "--tls-cert=" + cert_, "--tls-key=" + key_,
             "--token-file=" + tokens_});
  const std::string address = moed.Address();
  const auto as = [](const Identity& trusted, const std::string& token) {
    return ConnectionOptions{.roots = trusted.certificate,
                             .headers = {{"authorization", "Bearer " + token}}};
  };
  const Connection kept(address, as(server_, "first"));
  const Connection withdrawn(address, as(server_, "second"));
  std::array streams = {Exchange(kept), Exchange(withdrawn)};
  v1::ExchangeResponse echo;
  for (Exchange& stream : streams) ASSERT_TRUE(stream.Send("") && stream.Receive(echo));

  const Identity next("next");
  folder_.Write("tokens", "first\nthird\n");
  folder_.Write("cert", next.certificate);
  moed.Signal(SIGHUP);
  ASSERT_TRUE(moed.Says("keeping the old"));
  EXPECT_OK(Try(address, as(server_, "second")));

  folder_.Write("key", next.key);
  moed.Signal(SIGHUP);
  ASSERT_TRUE(moed.Says("reloaded"));
  EXPECT_OK(Try(address, as(next, "third")));
  EXPECT_EQ(Try(address, as(next, "second")).code(), StatusCode::kUnauthenticated);
  EXPECT_EQ(Try(address, as(server_, "third")).code(), StatusCode::kUnavailable);
  EXPECT_TRUE(streams[0].Send("") && streams[0].Receive(echo));
  EXPECT_FALSE(streams[1].Send("") && streams[1].Receive(echo));
  EXPECT_EQ(streams[1].Finish().code(), StatusCode::kUnauthenticated);
}

}  // namespace
}  // namespace moed::test
