// All that differs between Debian 12's gRPC 1.51, with protobuf 3.21, and current releases.
#pragma once

#include <cstdlib>
#include <functional>
#include <memory>
#include <string>
#include <utility>

#include "absl/strings/str_cat.h"
#include "google/protobuf/util/json_util.h"
#include "grpc/grpc_security.h"
#include "grpcpp/security/server_credentials.h"

#if GOOGLE_PROTOBUF_VERSION < 4000000
#include "google/protobuf/stubs/logging.h"
#include "grpc/support/log.h"
#else
#include "absl/log/globals.h"
#include "absl/log/initialize.h"
#include "absl/log/log_sink.h"
#include "absl/log/log_sink_registry.h"
#include "grpc/credentials.h"
#endif

namespace moed::grpc_versions {

using LogWriter = void (*)(const char* library, const std::string& text);

// Turns off the experiment of gRPC's that the server cannot work with. It sets a variable of the
// environment, so it must come before any thread is started and before gRPC is used.
inline void ChooseExperiments();

// Sends gRPC's and protobuf's own messages to `write`, for the rest of the process.
inline void RedirectLogs(LogWriter write);

// Makes JSON show the fields that have their default value.
inline void PrintDefaults(google::protobuf::util::JsonPrintOptions& options);

// Takes over credentials that were made with gRPC's C API.
class CoreCredentials;

#if GOOGLE_PROTOBUF_VERSION < 4000000

// With it, gRPC sets aside up to twice a connection's longest read.
constexpr char kUnwantedExperiment[] = "tcp_read_chunks";
constexpr bool kChecksSizeBeforeArrival = false;  // of a message

inline void RedirectLogs(LogWriter write) {
  static const LogWriter kWrite = write;
  gpr_set_log_function([](gpr_log_func_args* line) { kWrite("grpc", line->message); });
  google::protobuf::SetLogHandler([](google::protobuf::LogLevel, const char*, int,
                                     const std::string& text) { kWrite("protobuf", text); });
}

inline void PrintDefaults(google::protobuf::util::JsonPrintOptions& options) {
  options.always_print_primitive_fields = true;
}

class CoreCredentials : public grpc::ServerCredentials {
 public:
  explicit CoreCredentials(grpc_server_credentials* credentials)
      : credentials_(credentials, grpc_server_credentials_release) {}

  void SetAuthMetadataProcessor(
      const std::shared_ptr<grpc::AuthMetadataProcessor>& /*processor*/) override {}

 private:
  int AddPortToServer(const std::string& address, grpc_server* server) override {
    return grpc_server_add_http2_port(server, address.c_str(), credentials_.get());
  }

  const std::shared_ptr<grpc_server_credentials> credentials_;
};

#else

// With it, a call's peer no longer says which Unix socket it came on, and so who the caller is.
constexpr char kUnwantedExperiment[] = "event_engine_for_all_other_endpoints";
constexpr bool kChecksSizeBeforeArrival = true;

// Both libraries log through abseil, which also writes to standard error until it is told not to.
inline void RedirectLogs(LogWriter write) {
  static const LogWriter kWrite = write;
  struct Sink : absl::LogSink {
    void Send(const absl::LogEntry& entry) override {
      kWrite("grpc", std::string(entry.text_message()));
    }
  };
  absl::InitializeLog();
  absl::SetStderrThreshold(absl::LogSeverity::kFatal);
  absl::AddLogSink(new Sink);
}

inline void PrintDefaults(google::protobuf::util::JsonPrintOptions& options) {
  options.always_print_fields_with_no_presence = true;
}

class CoreCredentials : public grpc::ServerCredentials {
 public:
  explicit CoreCredentials(grpc_server_credentials* credentials) : ServerCredentials(credentials) {}
};

#endif

inline void ChooseExperiments() {
  constexpr char kVariable[] = "GRPC_EXPERIMENTS";
  const char* const given = std::getenv(kVariable);
  const std::string chosen =
      absl::StrCat("-", kUnwantedExperiment, ",", given == nullptr ? "" : given);
  setenv(kVariable, chosen.c_str(), /*overwrite=*/1);
}

}  // namespace moed::grpc_versions
