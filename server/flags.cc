#include "moed/server/flags.h"

#include <algorithm>
#include <array>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "moed/server/transport/address.h"

namespace moed::server {
namespace {

using Text = absl::string_view;

// Each flag's parser returns an error that says what it expected.
absl::Status Expected(const std::string& what) { return absl::InvalidArgumentError(what); }

absl::Status ParseCount(Text text, int least, int most, int& count) {
  if (absl::SimpleAtoi(text, &count) && count >= least && count <= most) return absl::OkStatus();
  return Expected(absl::StrCat("a number from ", least, " to ", most));
}

absl::Status ParseBytes(Text text, uint64_t most, uint64_t& bytes) {
  int shift = 0;
  if (absl::ConsumeSuffix(&text, "KiB")) {
    shift = 10;
  } else if (absl::ConsumeSuffix(&text, "MiB")) {
    shift = 20;
  } else if (absl::ConsumeSuffix(&text, "GiB")) {
    shift = 30;
  }
  if (!absl::SimpleAtoi(text, &bytes) || bytes == 0 || bytes > most >> shift) {
    return Expected(absl::StrCat("a size such as 4096 or 512MiB, from 1 to ", most, " bytes"));
  }
  bytes <<= shift;
  return absl::OkStatus();
}

absl::Status ParseListen(Text text, Flags& flags) {
  flags.server.listen = absl::StrSplit(text, ',');
  for (std::string& address : flags.server.listen) address = WithUnixScheme(address);
  if (std::ranges::none_of(flags.server.listen, &std::string::empty)) return absl::OkStatus();
  return Expected("a list of HOST:PORT or unix:PATH, with commas between them");
}

absl::Status ParseDevice(Text text, Flags& flags) {
  using Kind = DeviceChoice::Kind;
  flags.device = {.kind = text == "auto" ? Kind::kAuto : text == "cpu" ? Kind::kCpu : Kind::kCuda};
  if (flags.device.kind != Kind::kCuda || text == "cuda") return absl::OkStatus();
  if (absl::ConsumePrefix(&text, "cuda:") && absl::SimpleAtoi(text, &flags.device.index) &&
      flags.device.index >= 0) {
    return absl::OkStatus();
  }
  return Expected("auto, cpu or cuda:N");
}

absl::Status ParseModel(Text text, Flags& flags) {
  flags.server.model.name = std::string(text);
  return text.empty() ? Expected("a checkpoint's folder or hub name") : absl::OkStatus();
}

absl::Status ParseLayers(Text text, Flags& flags) {
  constexpr int kMost = 1'000'000;
  ModelChoice& model = flags.server.model;
  const size_t dash = text.find('-');
  const Text last = dash == Text::npos ? text : text.substr(dash + 1);
  if (ParseCount(text.substr(0, dash), 0, kMost, model.first_layer).ok() &&
      ParseCount(last, model.first_layer, kMost, model.last_layer).ok()) {
    return absl::OkStatus();
  }
  return Expected("a layer's number, or the first and the last as in 0-11");
}

absl::Status ParseDrain(Text text, Flags& flags) {
  int seconds = 0;
  absl::Status status = ParseCount(text, 0, 3600, seconds);
  flags.server.drain = std::chrono::seconds(seconds);
  return status;
}

absl::Status ParseConnectionAge(Text text, Flags& flags) {
  int seconds = 0;
  absl::Status status = ParseCount(text, 0, 86400, seconds);
  flags.server.connection_age = std::chrono::seconds(seconds);
  return status;
}

absl::Status ParseLogLevel(Text text, Flags& flags) {
  constexpr std::array<Text, 4> kNames = {"debug", "info", "warning", "error"};
  const auto* name = std::ranges::find(kNames, text);
  if (name == kNames.end()) return Expected("debug, info, warning or error");
  flags.log_level = static_cast<LogLevel>(name - kNames.begin());
  return absl::OkStatus();
}

absl::Status ParseLogFormat(Text text, Flags& flags) {
  flags.log_format = text == "json" ? LogFormat::kJson : LogFormat::kText;
  return text == "json" || text == "text" ? absl::OkStatus() : Expected("text or json");
}

absl::Status ParseMetricsListen(Text text, Flags& flags) {
  flags.server.metrics_listen = std::string(text);
  return IsHostAndPort(flags.server.metrics_listen) ? absl::OkStatus() : Expected("HOST:PORT");
}

template <bool AccessOptions::*kSwitch>
absl::Status ParseSwitch(Text text, Flags& flags) {
  flags.server.access.*kSwitch = text == "true";
  return text == "true" || text == "false" ? absl::OkStatus() : Expected("true or false");
}

// An unset variable in a script must not quietly turn protection off.
template <std::string AccessOptions::*kPath>
absl::Status ParsePath(Text text, Flags& flags) {
  flags.server.access.*kPath = std::string(text);
  return text.empty() ? Expected("the path of a file") : absl::OkStatus();
}

template <int Limits::*kLimit, int kLeast, int kMost>
absl::Status ParseCountLimit(Text text, Flags& flags) {
  return ParseCount(text, kLeast, kMost, flags.server.limits.*kLimit);
}

template <uint64_t Limits::*kLimit, uint64_t kMost = uint64_t{1} << 50>
absl::Status ParseBytesLimit(Text text, Flags& flags) {
  return ParseBytes(text, kMost, flags.server.limits.*kLimit);
}

struct Flag {
  Text name;
  Text value;  // empty for a switch, whose value is "true" unless one follows `=`
  Text help;
  absl::Status (*parse)(Text, Flags&);
};

constexpr auto kFlags = std::to_array<Flag>({
    {"--model", "DIR", "a checkpoint to serve: its folder, or a hub name that is in the cache",
     ParseModel},
    {"--layers", "A-B", "serve only its MoE layers from A to B, both included (all)", ParseLayers},
    {"--listen", "ADDR,...", "HOST:PORT or a socket's path; port 0 picks one (127.0.0.1:50051)",
     ParseListen},
    {"--device", "DEVICE", "cpu, cuda:N, or auto: cuda:0, or cpu where there is no GPU (auto)",
     ParseDevice},
    {"--threads", "N", "threads for the CPU kernels (0: one for each CPU)",
     [](Text text, Flags& flags) { return ParseCount(text, 0, 1024, flags.threads); }},
    {"--spin-threads", "N", "threads that may spin for a busy client's next message (CPUs / 4)",
     [](Text text, Flags& flags) {
       return ParseCount(text, 0, 1024, flags.server.spin_threads.emplace());
     }},
    {"--streams", "N", "lanes: calls that run at once, each on its own CUDA stream (8)",
     ParseCountLimit<&Limits::lanes, 1, 256>},
    {"--max-queue", "N", "calls that may wait for a lane (1024)",
     ParseCountLimit<&Limits::max_queue, 0, 1 << 16>},
    {"--max-graphs", "N", "CUDA graphs for each lane; 0 for none (128 + 16 for each layer)",
     ParseCountLimit<&Limits::max_graphs, 0, 1 << 16>},
    {"--max-message-bytes", "SIZE", "of a request or a response (2GiB - 1)",
     ParseBytesLimit<&Limits::max_message_bytes, Limits::kLargestMessage>},
    {"--max-output-bytes", "SIZE", "of one call's outputs, before trimming (4GiB)",
     ParseBytesLimit<&Limits::max_output_bytes>},
    {"--max-device-bytes", "SIZE", "of the device pool (a third of the device's free memory)",
     ParseBytesLimit<&Limits::max_device_bytes>},
    {"--max-host-bytes", "SIZE", "of the requests and responses in the server (up to 8GiB)",
     ParseBytesLimit<&Limits::max_host_bytes>},
    {"--max-pinned-bytes", "SIZE", "of the pinned pool (up to 1GiB)",
     ParseBytesLimit<&Limits::max_pinned_bytes>},
    {"--max-buffer-bytes", "SIZE", "of all buffers (a third of the device's free memory)",
     ParseBytesLimit<&Limits::max_buffer_bytes>},
    {"--max-buffers", "N", "handles from CreateBuffer and ExportBuffer (4096)",
     ParseCountLimit<&Limits::max_buffers, 0, 1 << 16>},
    {"--max-region-bytes", "SIZE", "of all imported regions (64GiB)",
     ParseBytesLimit<&Limits::max_region_bytes>},
    {"--max-regions", "N", "handles from ImportBuffer (256)",
     ParseCountLimit<&Limits::max_regions, 0, 1 << 16>},
    {"--max-exchanges", "N", "exchanges that are open at once (1024)",
     ParseCountLimit<&Limits::max_exchanges, 0, 1 << 16>},
    {"--max-connections", "N", "past it, a new connection replaces the idlest (up to 16384)",
     ParseCountLimit<&Limits::max_connections, 1, 1 << 20>},
    {"--max-load-counters", "N", "names under which load is counted (1024)",
     ParseCountLimit<&Limits::max_load_counters, 0, 1 << 16>},
    {"--lease-seconds", "N", "how long an unused handle lives, unless it asks otherwise (300)",
     ParseCountLimit<&Limits::lease_seconds, 1, Limits::kLongestLeaseSeconds>},
    {"--send-timeout-seconds", "N", "how long a client may leave a response unread (60)",
     ParseCountLimit<&Limits::send_timeout_seconds, 1, 86400>},
    {"--tls-cert", "FILE", "PEM certificate chain, for TLS on every HOST:PORT",
     ParsePath<&AccessOptions::tls_cert>},
    {"--tls-key", "FILE", "its PEM private key", ParsePath<&AccessOptions::tls_key>},
    {"--tls-client-ca", "FILE", "PEM authorities, one of which must have signed each client",
     ParsePath<&AccessOptions::tls_client_ca>},
    {"--token-file", "FILE", "bearer tokens, one a line, one of which each call must have",
     ParsePath<&AccessOptions::token_file>},
    {"--allow-regions", "", "ExportBuffer and ImportBuffer over TCP too",
     ParseSwitch<&AccessOptions::allow_regions>},
    {"--insecure", "", "listen beyond loopback without TLS, or without tokens or a client CA",
     ParseSwitch<&AccessOptions::insecure>},
    {"--insecure-metrics", "", "serve the metrics, which anyone may read, beyond loopback",
     ParseSwitch<&AccessOptions::insecure_metrics>},
    {"--max-connection-seconds", "N",
     "then a connection takes no new calls (300 beyond loopback, else 0: never)",
     ParseConnectionAge},
    {"--metrics-listen", "HOST:PORT", "serve Prometheus metrics at /metrics", ParseMetricsListen},
    {"--drain-seconds", "N", "how long stopping waits for running calls (5)", ParseDrain},
    {"--log-level", "LEVEL", "debug, info, warning or error (info)", ParseLogLevel},
    {"--log-format", "FORMAT", "text or json (text)", ParseLogFormat},
});

// Takes one flag, and its value, from the front of `arguments`.
absl::Status ParseNext(std::span<const std::string>& arguments, Flags& flags) {
  const Text argument = arguments.front();
  arguments = arguments.subspan(1);
  if (argument == "--help" || argument == "-h" || argument == "--version") {
    (argument == "--version" ? flags.version : flags.help) = true;
    return absl::OkStatus();
  }
  const Text name = argument.substr(0, argument.find('='));
  const auto* flag = std::ranges::find(kFlags, name, &Flag::name);
  if (flag == kFlags.end()) {
    return absl::InvalidArgumentError(absl::StrCat(name, ": is not a flag; see --help"));
  }
  Text value;
  if (name.size() < argument.size()) {
    value = argument.substr(name.size() + 1);
  } else if (flag->value.empty()) {
    value = "true";
  } else if (!arguments.empty()) {
    value = arguments.front();
    arguments = arguments.subspan(1);
  }
  const absl::Status status = flag->parse(value, flags);
  if (status.ok()) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrCat(name, ": is ", value.empty() ? "empty" : value,
                                                 ", but must be ", status.message()));
}

}  // namespace

absl::StatusOr<Flags> ParseFlags(std::span<const std::string> arguments) {
  Flags flags;
  while (!arguments.empty()) {
    if (absl::Status status = ParseNext(arguments, flags); !status.ok()) return status;
  }
  const ModelChoice& model = flags.server.model;
  if (model.name.empty() && model.last_layer != ModelChoice().last_layer) {
    return absl::InvalidArgumentError("--layers: needs --model");
  }
  return flags;
}

std::string Usage() {
  std::string usage =
      "Usage: moed [FLAG]...\n"
      "Serves Mixture-of-Experts layers and their stages over gRPC, until SIGTERM or SIGINT.\n"
      "SIGHUP reloads the tokens and certificates.\n\n";
  const auto add = [&](Text flag, Text help) {
    absl::StrAppendFormat(&usage, "  %-28s%s\n", flag, help);
  };
  for (const Flag& flag : kFlags) {
    add(absl::StrCat(flag.name, flag.value.empty() ? "" : "=", flag.value), flag.help);
  }
  add("--help", "print this text");
  add("--version", "print the version");
  return usage +
         "\nDefaults are in parentheses. With --model, those of memory come from what it leaves "
         "free.\n"
         "A SIZE is in bytes, or ends in KiB, MiB or GiB.\n";
}

}  // namespace moed::server
