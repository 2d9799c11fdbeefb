#include "moed/client/cli/command_line.h"

#include <algorithm>
#include <string_view>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "moed/common/flags.h"
#include "moed/kernels/core/status_macros.h"
#include "moed/kernels/op_list.h"

namespace moed::cli {
namespace {

#define MOED_COMMAND(Op, name, summary) {name, Action::kOp, #Op, summary},
constexpr Command kCommands[] = {
    MOED_FOR_EACH_SERVED_OP(MOED_COMMAND)  //
    {"info", Action::kPrint, "GetInfo", "print the server's device, model, limits and counters"},
    {"load", Action::kPrint, "GetLoad", "print the counts of choices per expert, over all servers"},
    {"place", Action::kPlace, nullptr, "write a placement of the experts for the load so far"},
    {"health", Action::kHealth, nullptr, "exit with 0 if the server is SERVING"},
    {"bench", Action::kBench, nullptr, "time calls beside a bare gRPC echo of the same size"},
};

constexpr char kExamples[] = R"(Examples:
  moectl forward --layer=1 --in=x.safetensors --out=answer.safetensors
  moectl route --model=config.json --in=logits.safetensors --out=routed.safetensors
  moectl dispatch --options='{"router": {"top_k": 2, "score": "sigmoid"}, "layout": {"align": 128}}' \
      --in=logits.safetensors --in=x.safetensors --out=rows.safetensors
  moectl load --options='{"name": "layer7", "reset": true}'
  moectl place --server=a:50051,b:50051 --sizes=20GiB,100% --out=placement.json)";

template <typename... Parts>
absl::Status Misuse(const Parts&... parts) {
  return absl::InvalidArgumentError(absl::StrCat(parts..., "; see --help"));
}

template <typename Time>
void AddTime(CLI::App& app, const char* name, Time& time, const char* help,
             bool may_be_zero = false) {
  const auto parse = [&time, may_be_zero](const std::string& text) {
    absl::Duration given;
    if (!absl::ParseDuration(text, &given) && !absl::ParseDuration(text + "s", &given))
      return false;
    time = given;
    return given > absl::ZeroDuration() || (may_be_zero && given == absl::ZeroDuration());
  };
  app.add_option(name)->description(help)->type_name("TIME")->check(
      flags::Expecting("a positive time such as 30 or 500ms", parse));
}

bool ParseSize(absl::string_view text, ShardSize& size) {
  double number = 0;
  if (absl::ConsumeSuffix(&text, "%")) {
    return absl::SimpleAtod(text, &size.percent) && size.percent > 0 && size.percent <= 100;
  }
  for (const auto& [unit, bytes] : {std::pair{"KiB", 0x1p10}, {"MiB", 0x1p20}, {"GiB", 0x1p30}}) {
    if (!absl::ConsumeSuffix(&text, unit)) continue;
    if (!absl::SimpleAtod(text, &number) || !(number > 0 && number * bytes < 0x1p50)) return false;
    size.bytes = static_cast<uint64_t>(number * bytes);
    return true;
  }
  return false;
}

bool ParseSpeed(absl::string_view text, double& speed) {
  return absl::SimpleAtod(text, &speed) && speed >= 1e-6 && speed <= 1e6;
}

template <typename Value>
void AddPerShard(CLI::App& app, const char* name, std::vector<Value>& values, const char* help,
                 const char* expected, bool (*parse_one)(absl::string_view, Value&)) {
  const auto parse = [&values, parse_one](const std::string& text) {
    values.clear();
    for (const absl::string_view each : absl::StrSplit(text, ',')) {
      if (!parse_one(absl::StripAsciiWhitespace(each), values.emplace_back())) return false;
    }
    return true;
  };
  app.add_option(name)->description(help)->type_name("LIST")->check(
      flags::Expecting(expected, parse));
}

void AddFlags(CLI::App& app, CommandLine& line) {
  constexpr int kMillion = 1'000'000;
  const auto add = [&](const char* name, const char* type, auto& value, const char* help) {
    return app.add_option(name, value, help)->type_name(type);
  };
  const auto add_list = [&](const char* name, const char* type, auto& values, const char* help) {
    add(name, type, values, help)->take_all()->allow_extra_args(false);
  };
  ClientOptions& client = line.client;
  add("--server", "ADDR", line.server,
      "HOST:PORT or a socket's path; several, with commas (127.0.0.1:50051)");
  add_list("--in", "FILE", line.in,
           "safetensors, named as the request's fields; the later file wins");
  add("--out", "FILE", line.out, "the file to write the response's tensors, or the placement, to");
  add("--model", "FILE", line.model,
      "a Hugging Face config.json, which sets router and layout.num_experts;\nor its checkpoint's "
      "folder, which with --layer also gives the bias");
  add("--layer", "N", line.layer, "the layer that forward runs, or the one to take from --model")
      ->transform(flags::Between(0, kMillion));
  add_list("--options", "JSON", line.options,
           "the request's other fields, which override --model and --layer");
  AddTime(app, "--timeout", client.timeout, "seconds, or a number with a unit such as 500ms (60)");
  add("--connections", "N", client.connections,
      "the most connections that a large tensor is spread over (8)")
      ->transform(flags::Between(1, 64));

  app.option_defaults()->group("Access");
  add("--tls-ca", "FILE", client.tls_ca,
      "use TLS, and trust what these PEM certificates have signed");
  add("--tls-cert", "FILE", client.tls_cert, "this client's certificate, for mutual TLS");
  add("--tls-key", "FILE", client.tls_key, "its key");
  add("--tls-server-name", "NAME", client.tls_server_name,
      "the name in the server's certificate, if not the address's host");
  add("--token-file", "FILE", client.token_file, "send the file's first token as the bearer token");
  app.add_flag("--insecure", client.insecure,
               "send it even without TLS to an address that is not loopback");

  app.option_defaults()->group("Options of place");
  AddPerShard(app, "--sizes", line.place.sizes,
              "what each shard's routed experts may take (what they take now)",
              "sizes such as 20GiB or 25%, with commas between", ParseSize);
  AddPerShard(app, "--speeds", line.place.speeds,
              "each shard's relative speed (20 if it runs on a GPU now, or else 1)",
              "positive numbers with commas between", ParseSpeed);

  app.option_defaults()->group("Options of bench");
  add("--filter", "TEXT", line.bench.filter,
      "only the cases with this in their name; $ ends a name, a comma is \"or\"");
  AddTime(app, "--seconds", line.bench.time, "for each case, and again for its echo (0.5)");
  add("--rate", "N", line.bench.rate, "calls a second in the open loop (2000)")
      ->transform(flags::Between(1, kMillion));
  AddTime(app, "--spin", client.spin,
          "how long to poll for an answer before sleeping; 0 for never (2.5ms)",
          /*may_be_zero=*/true);
  app.add_flag("--json", line.bench.json, "print a list of objects instead of a table");
}

absl::Status CheckComplete(const CommandLine& line) {
  const char* name = line.command->name;
  if (std::string_view(name) == "forward") {
    if (!line.model.empty()) return Misuse("forward takes no --model; give it to the server");
  } else if (line.layer.has_value() && line.model.empty()) {
    return Misuse("--layer needs --model");
  }
  if (line.command->action == Action::kOp) {
    if (line.in.empty()) return Misuse(name, " needs --in");
    if (line.out.empty()) return Misuse(name, " needs --out");
  } else if (line.command->action == Action::kPlace) {
    if (line.out.empty()) return Misuse(name, " needs --out");
    if (!line.in.empty() || !line.model.empty()) return Misuse(name, " takes no --in or --model");
  } else if (!line.in.empty() || !line.out.empty() || !line.model.empty()) {
    return Misuse(name, " takes no --in, --out or --model");
  }
  if (line.command->method == nullptr && !line.options.empty()) {
    return Misuse(name, " takes no --options");
  }
  if (line.command->action != Action::kPlace &&
      !(line.place.sizes.empty() && line.place.speeds.empty())) {
    return Misuse("--sizes and --speeds are for place");
  }
  if (line.command->action != Action::kBench && line.bench != bench::Options()) {
    return Misuse("--filter, --seconds, --rate and --json are for bench");
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<CommandLine> ParseCommandLine(const std::vector<std::string>& arguments) {
  std::string description = "Calls a moed server.\n\nCommands:\n";
  std::vector<std::string> names;
  for (const Command& command : kCommands) {
    absl::StrAppendFormat(&description, "  %-16s %s\n", command.name, command.summary);
    names.emplace_back(command.name);
  }
  CommandLine line;
  std::string name;
  CLI::App app(description, "moectl");
  flags::SetUp(app, MOED_VERSION);
  app.footer(kExamples)->add_option("COMMAND", name, "one of the above")->type_name("");
  AddFlags(app, line);
  MOED_ASSIGN_OR_RETURN(line.text_to_print, flags::Parse(app, arguments));
  if (name == "help") line.text_to_print = app.help();
  if (!line.text_to_print.empty()) return line;
  if (name.empty()) return Misuse("no command given");
  line.command = std::ranges::find(kCommands, name, &Command::name);
  if (line.command == std::end(kCommands)) {
    return absl::InvalidArgumentError(
        absl::StrCat("unknown command \"", name, "\"", flags::Advice(name, names)));
  }
  MOED_RETURN_IF_ERROR(CheckComplete(line));
  return line;
}

}  // namespace moed::cli
