#include "moed/server/flags.h"

#include <algorithm>
#include <array>

#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "moed/common/flags.h"
#include "moed/kernels/core/status_macros.h"
#include "moed/server/runtime/batches/batch.h"
#include "moed/server/transport/address.h"
#include "moed/server/version.h"

namespace moed::server {
namespace {

using flags::Between;
using flags::Expecting;
using Text = absl::string_view;

template <typename Count>
void AddCount(CLI::App& app, const char* name, Count& count, int least, int most,
              const char* help) {
  app.add_option_function<int>(
         name, [&count](int given) { count = Count(given); }, help)
      ->transform(Between(least, most))
      ->type_name("N");
}

// `parse` stores the value, and returns false if it is not as `expected`.
template <typename Parse>
void AddParsed(CLI::App& app, const char* name, const char* type, const std::string& expected,
               const char* help, Parse parse) {
  app.add_option(name)->description(help)->type_name(type)->check(Expecting(expected, parse));
}

void AddSize(CLI::App& app, const char* name, uint64_t& bytes, const char* help,
             uint64_t most = uint64_t{1} << 50) {
  const auto parse = [&bytes, most](Text text) {
    const int shift = absl::ConsumeSuffix(&text, "KiB")   ? 10
                      : absl::ConsumeSuffix(&text, "MiB") ? 20
                      : absl::ConsumeSuffix(&text, "GiB") ? 30
                                                          : 0;
    if (!absl::SimpleAtoi(text, &bytes) || bytes == 0 || bytes > most >> shift) return false;
    bytes <<= shift;
    return true;
  };
  AddParsed(app, name, "SIZE",
            absl::StrCat("a size such as 4096 or 512MiB, from 1 to ", most, " bytes"), help, parse);
}

bool ParseListen(std::vector<std::string>& addresses, Text text) {
  addresses = absl::StrSplit(text, ',');
  for (std::string& address : addresses) address = WithUnixScheme(address);
  return std::ranges::none_of(addresses, &std::string::empty);
}

bool ParseDevice(DeviceChoice& device, Text text) {
  using Kind = DeviceChoice::Kind;
  device = {.kind = text == "auto" ? Kind::kAuto : text == "cpu" ? Kind::kCpu : Kind::kCuda};
  if (device.kind != Kind::kCuda || text == "cuda") return true;
  return absl::ConsumePrefix(&text, "cuda:") && absl::SimpleAtoi(text, &device.index) &&
         device.index >= 0;
}

bool ParseLayers(ModelChoice& model, Text text) {
  constexpr int kMost = 1'000'000;
  const size_t dash = text.find('-');
  return absl::SimpleAtoi(text.substr(0, dash), &model.first_layer) &&
         absl::SimpleAtoi(dash == Text::npos ? text : text.substr(dash + 1), &model.last_layer) &&
         model.first_layer <= model.last_layer && model.last_layer <= kMost;
}

bool ParseQuantize(LoadFormat& format, Text text) {
  const std::optional<LoadFormat> named = LoadFormatNamed({text.data(), text.size()});
  format = named.value_or(format);
  return named.has_value();
}

bool ParseShard(Shard& shard, Text text) {
  const size_t slash = text.find('/');
  return slash != Text::npos && absl::SimpleAtoi(text.substr(0, slash), &shard.index) &&
         absl::SimpleAtoi(text.substr(slash + 1), &shard.count) && shard.index >= 0 &&
         shard.index < shard.count && shard.count <= Shard::kMost;
}

bool ParseLogLevel(LogLevel& level, Text text) {
  constexpr std::array<Text, 4> kNames = {"debug", "info", "warning", "error"};
  const auto* name = std::ranges::find(kNames, text);
  if (name != kNames.end()) level = static_cast<LogLevel>(name - kNames.begin());
  return name != kNames.end();
}

void AddServing(CLI::App& app, Flags& flags) {
  ServerOptions& server = flags.server;
  app.add_option("--model", server.model.name,
                 "a checkpoint to serve: its folder, or a hub name that is in the cache")
      ->type_name("DIR");
  AddParsed(app, "--layers", "A-B", "a layer's number, or the first and the last as in 0-11",
            "serve only its MoE layers from A to B, both included (all)",
            std::bind_front(ParseLayers, std::ref(server.model)));
  AddParsed(app, "--quantize", "FORMAT", "fp8 or int4",
            "round its routed experts to fp8 or int4 as they load (as stored)",
            std::bind_front(ParseQuantize, std::ref(server.model.quantize)));
  AddParsed(app, "--shard", "I/N",
            absl::StrCat("I/N as in 0/2, with I from 0 to N - 1 and N up to ", Shard::kMost),
            "hold only shard I of N of each layer's experts, counting from 0 (0/1)",
            std::bind_front(ParseShard, std::ref(server.model.shard)));
  app.add_option("--placement", server.model.shard.placement,
                 "each shard's experts, from moectl place (an even split by index)")
      ->type_name("FILE")
      ->check(Expecting("a file's path", [](Text text) { return !text.empty(); }));
  AddParsed(app, "--listen", "ADDR,...",
            "a list of HOST:PORT or unix:PATH, with commas between them",
            "HOST:PORT or a socket's path; port 0 picks one (127.0.0.1:50051)",
            std::bind_front(ParseListen, std::ref(server.listen)));
  AddParsed(app, "--device", "DEVICE", "auto, cpu or cuda:N",
            "cpu, cuda:N, or auto: cuda:0, or cpu where there is no GPU (auto)",
            std::bind_front(ParseDevice, std::ref(flags.device)));
  AddCount(app, "--threads", flags.threads, 0, 1024,
           "threads for the CPU kernels (0: one for each CPU)");
  AddCount(app, "--spin-threads", server.spin_threads, 0, 1024,
           "threads that may spin for a busy client's next message (CPUs / 4)");
  AddCount(app, "--drain-seconds", server.drain, 0, 3600,
           "how long stopping waits for running calls (5)");
  AddCount(app, "--max-connection-seconds", server.connection_age, 0, 86400,
           "then a connection takes no new calls (300 beyond loopback, else 0: never)");
  app.add_option("--metrics-listen", server.metrics_listen, "serve Prometheus metrics at /metrics")
      ->type_name("HOST:PORT")
      ->check(Expecting("HOST:PORT", IsHostAndPort));
  AddParsed(app, "--log-level", "LEVEL", "debug, info, warning or error",
            "debug, info, warning or error (info)",
            std::bind_front(ParseLogLevel, std::ref(flags.log_level)));
  AddParsed(app, "--log-format", "FORMAT", "text or json", "text or json (text)",
            [&flags](Text text) {
              flags.log_format = text == "json" ? LogFormat::kJson : LogFormat::kText;
              return text == "json" || text == "text";
            });
}

void AddLimits(CLI::App& app, Limits& limits) {
  constexpr int kMany = 1 << 16;
  AddCount(app, "--streams", limits.lanes, 1, 256,
           "lanes: calls that run at once, each on its own CUDA stream (8)");
  AddCount(app, "--max-queue", limits.max_queue, 0, kMany, "calls that may wait for a lane (1024)");
  AddCount(app, "--max-merged-tokens", limits.max_merged_tokens, 0, Batch::kMostTokens,
           "of the Forward calls that run as one batch; 0 merges none (256)");
  AddCount(app, "--max-graphs", limits.max_graphs, 0, kMany,
           "CUDA graphs for each lane; 0 for none (128 + 48 for each layer)");
  AddSize(app, "--max-message-bytes", limits.max_message_bytes,
          "of a request or a response (2GiB - 1)", Limits::kLargestMessage);
  AddSize(app, "--max-output-bytes", limits.max_output_bytes,
          "of one call's outputs, before trimming (4GiB)");
  AddSize(app, "--max-device-bytes", limits.max_device_bytes,
          "of the device pool (a third of the device's free memory)");
  AddSize(app, "--max-host-bytes", limits.max_host_bytes,
          "of the requests and responses in the server (up to 8GiB)");
  AddSize(app, "--max-pinned-bytes", limits.max_pinned_bytes, "of the pinned pool (up to 1GiB)");
  AddSize(app, "--max-buffer-bytes", limits.max_buffer_bytes,
          "of all buffers (a third of the device's free memory)");
  AddCount(app, "--max-buffers", limits.max_buffers, 0, kMany,
           "handles from CreateBuffer and ExportBuffer (4096)");
  AddSize(app, "--max-region-bytes", limits.max_region_bytes, "of all imported regions (64GiB)");
  AddCount(app, "--max-regions", limits.max_regions, 0, kMany, "handles from ImportBuffer (256)");
  AddCount(app, "--max-exchanges", limits.max_exchanges, 0, kMany,
           "exchanges that are open at once (1024)");
  AddCount(app, "--max-connections", limits.max_connections, 1, 1 << 20,
           "past it, a new connection replaces the idlest (up to 16384)");
  AddCount(app, "--max-load-counters", limits.max_load_counters, 0, kMany,
           "names under which load is counted (1024)");
  AddCount(app, "--lease-seconds", limits.lease_seconds, 1, Limits::kLongestLeaseSeconds,
           "how long an unused handle lives, unless it asks otherwise (300)");
  AddCount(app, "--send-timeout-seconds", limits.send_timeout_seconds, 1, 86400,
           "how long a client may leave a response unread (60)");
}

void AddAccess(CLI::App& app, AccessOptions& access) {
  const auto add_file = [&](const char* name, std::string& path, const char* help) {
    app.add_option(name, path, help)->type_name("FILE");
  };
  add_file("--tls-cert", access.tls_cert, "PEM certificate chain, for TLS on every HOST:PORT");
  add_file("--tls-key", access.tls_key, "its PEM private key");
  add_file("--tls-client-ca", access.tls_client_ca,
           "PEM authorities, one of which must have signed each client");
  add_file("--token-file", access.token_file,
           "bearer tokens, one a line, one of which each call must have");
  app.add_flag("--allow-regions", access.allow_regions,
               "ExportBuffer and ImportBuffer over TCP too");
  app.add_flag("--insecure", access.insecure,
               "listen beyond loopback without TLS, or without tokens or a client CA");
  app.add_flag("--insecure-metrics", access.insecure_metrics,
               "serve the metrics, which anyone may read, beyond loopback");
}

}  // namespace

absl::StatusOr<Flags> ParseFlags(std::span<const std::string> arguments) {
  Flags parsed;
  CLI::App app(
      "Serves Mixture-of-Experts layers and their stages over gRPC, until SIGTERM or SIGINT.\n"
      "SIGHUP reloads the tokens and certificates.\n",
      "moed");
  app.footer(
      "Defaults are in parentheses. With --model, those of memory come from what it leaves free.\n"
      "A SIZE is in bytes, or ends in KiB, MiB or GiB.");
  flags::SetUp(app, kVersion);
  AddServing(app, parsed);
  app.option_defaults()->group("Limits");
  AddLimits(app, parsed.server.limits);
  app.option_defaults()->group("Access");
  AddAccess(app, parsed.server.access);
  app.get_option("--quantize")->needs("--model");
  app.get_option("--layers")->needs("--model");
  app.get_option("--shard")->needs("--model");
  app.get_option("--placement")->needs("--shard");
  MOED_ASSIGN_OR_RETURN(parsed.text_to_print, flags::Parse(app, arguments));
  return parsed;
}

}  // namespace moed::server
