#include "moed/client/cli/command_line.h"

#include <algorithm>
#include <string_view>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "moed/kernels/op_list.h"

namespace moed::cli {
namespace {

#define MOED_COMMAND(Op, name, summary) {name, Action::kOp, #Op, summary},
constexpr Command kCommands[] = {
    MOED_FOR_EACH_SERVED_OP(MOED_COMMAND)  //
    {"info", Action::kPrint, "GetInfo", "print the server's device, model, limits and counters"},
    {"load", Action::kPrint, "GetLoad", "print the counts of choices per expert, over all servers"},
    {"health", Action::kHealth, nullptr, "exit with 0 if the server is SERVING"},
    {"bench", Action::kBench, nullptr, "time calls beside a bare gRPC echo of the same size"},
};

constexpr char kFlags[] = R"(
Flags:
  --server=ADDR    HOST:PORT or a socket's path (default 127.0.0.1:50051); several, with commas
  --in=FILE        a safetensors file with tensors named as the request's fields; may repeat,
                   and the later file wins
  --out=FILE       the safetensors file to write the response's tensors to
  --model=FILE     a Hugging Face config.json, which sets router and layout.num_experts; or its
                   checkpoint's folder, which with --layer also gives the router's bias
  --layer=N        the layer that forward runs; else that of --model, where its layers differ
  --options=JSON   the request's other fields, which override --model and --layer; may repeat
  --timeout=TIME   seconds, or a number with a unit such as 500ms (default 60)
  --connections=N  the most connections that a large tensor is spread over (default 8)
  --help           print this text
  --version        print moectl's version

Access:
  --tls-ca=FILE            use TLS, and trust what these PEM certificates have signed
  --tls-cert=FILE          this client's certificate, for mutual TLS
  --tls-key=FILE           its key
  --tls-server-name=NAME   the name in the server's certificate, if not the address's host
  --token-file=FILE        send the file's first token as the bearer token
  --insecure               send it even without TLS to an address that is not loopback

Flags of bench:
  --filter=TEXT    only the cases with this in their name; $ is a name's end, and a comma "or"
  --seconds=TIME   for each case, and again for its echo (default 0.5)
  --rate=N         calls a second in the open loop (default 2000)
  --spin=TIME      how long to poll for an answer before sleeping; 0 for never (default 2.5ms)
  --json           print a list of objects instead of a table

Examples:
  moectl forward --layer=1 --in=x.safetensors --out=answer.safetensors
  moectl route --model=config.json --in=logits.safetensors --out=routed.safetensors
  moectl dispatch --options='{"router": {"top_k": 2, "score": "sigmoid"}, "layout": {"align": 128}}' \
      --in=logits.safetensors --in=x.safetensors --out=rows.safetensors
  moectl load --options='{"name": "layer7", "reset": true}'
)";

template <typename... Parts>
absl::Status Misuse(const Parts&... parts) {
  return absl::InvalidArgumentError(absl::StrCat(parts..., " (see moectl --help)"));
}

absl::Status SetCommand(const std::string& name, CommandLine& line) {
  if (line.command != nullptr) return Misuse("unexpected argument \"", name, "\"");
  line.command = std::ranges::find(kCommands, name, &Command::name);
  if (line.command == std::end(kCommands)) return Misuse("unknown command \"", name, "\"");
  return absl::OkStatus();
}

absl::Status SetNumber(const std::string& flag, const std::string& value, int least, int most,
                       int& number) {
  if (absl::SimpleAtoi(value, &number) && number >= least && number <= most)
    return absl::OkStatus();
  return Misuse(flag, ": is ", value, ", expected a whole number from ", least, " to ", most);
}

absl::Status SetTime(const std::string& flag, const std::string& value, absl::Duration& time) {
  const bool parsed = absl::ParseDuration(value, &time) || absl::ParseDuration(value + "s", &time);
  if (parsed && time > absl::ZeroDuration()) return absl::OkStatus();
  return Misuse(flag, ": is ", value, ", expected a positive time such as 30 or 500ms");
}

std::string* TextFlag(const std::string& flag, CommandLine& line) {
  if (flag == "--server") return &line.server;
  if (flag == "--in") return &line.in.emplace_back();
  if (flag == "--out") return &line.out;
  if (flag == "--model") return &line.model;
  if (flag == "--options") return &line.options.emplace_back();
  if (flag == "--tls-ca") return &line.client.tls_ca;
  if (flag == "--tls-cert") return &line.client.tls_cert;
  if (flag == "--tls-key") return &line.client.tls_key;
  if (flag == "--tls-server-name") return &line.client.tls_server_name;
  if (flag == "--token-file") return &line.client.token_file;
  if (flag == "--filter") return &line.bench.filter;
  return nullptr;
}

absl::Status SetFlag(const std::string& flag, const std::string& value, CommandLine& line) {
  constexpr int kMillion = 1'000'000;
  absl::Status status;
  if (std::string* text = TextFlag(flag, line)) {
    *text = value;
  } else if (flag == "--layer") {
    status = SetNumber(flag, value, 0, kMillion, line.layer.emplace());
  } else if (flag == "--connections") {
    status = SetNumber(flag, value, 1, 64, line.client.connections);
  } else if (flag == "--rate") {
    status = SetNumber(flag, value, 1, kMillion, line.bench.rate);
  } else if (flag == "--timeout") {
    status = SetTime(flag, value, line.client.timeout);
  } else if (flag == "--spin") {
    absl::Duration& spin = line.client.spin.emplace();
    if (value != "0") status = SetTime(flag, value, spin);
  } else if (flag == "--seconds") {
    status = SetTime(flag, value, line.bench.time);
  } else {
    return flag == "--json" || flag == "--insecure" ? Misuse(flag, " takes no value")
                                                    : Misuse("unknown flag ", flag);
  }
  return value.empty() ? Misuse(flag, " needs a value") : status;
}

absl::Status CheckComplete(const CommandLine& line) {
  if (line.command == nullptr) return Misuse("no command given");
  const char* name = line.command->name;
  if (std::string_view(name) == "forward") {
    if (!line.model.empty()) return Misuse("forward takes no --model; give it to the server");
  } else if (line.layer.has_value() && line.model.empty()) {
    return Misuse("--layer needs --model");
  }
  if (line.command->action == Action::kOp) {
    if (line.in.empty()) return Misuse(name, " needs --in");
    if (line.out.empty()) return Misuse(name, " needs --out");
  } else if (!line.in.empty() || !line.out.empty() || !line.model.empty()) {
    return Misuse(name, " takes no --in, --out or --model");
  }
  if (line.command->method == nullptr && !line.options.empty()) {
    return Misuse(name, " takes no --options");
  }
  if (line.command->action != Action::kBench && line.bench != bench::Options()) {
    return Misuse("--filter, --seconds, --rate and --json are for bench");
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<CommandLine> ParseCommandLine(const std::vector<std::string>& arguments) {
  CommandLine line;
  for (size_t i = 0; i < arguments.size(); ++i) {
    const std::string& argument = arguments[i];
    if (argument == "--help" || argument == "-h" || argument == "help") return CommandLine{};
    if (argument == "--version") return CommandLine{.version = true};
    absl::Status status;
    if (!argument.starts_with('-')) {
      status = SetCommand(argument, line);
    } else if (argument == "--json") {
      line.bench.json = true;
    } else if (argument == "--insecure") {
      line.client.insecure = true;
    } else if (const size_t equals = argument.find('='); equals != std::string::npos) {
      status = SetFlag(argument.substr(0, equals), argument.substr(equals + 1), line);
    } else {
      const bool has_value = i + 1 < arguments.size() && !arguments[i + 1].starts_with("--");
      status = SetFlag(argument, has_value ? arguments[++i] : "", line);
    }
    if (!status.ok()) return status;
  }
  if (absl::Status status = CheckComplete(line); !status.ok()) return status;
  return line;
}

std::string Usage() {
  std::string text = "Usage: moectl COMMAND [FLAGS]\n\nCalls a moed server.\n\nCommands:\n";
  for (const Command& command : kCommands) {
    absl::StrAppendFormat(&text, "  %-16s %s\n", command.name, command.summary);
  }
  return text + kFlags;
}

}  // namespace moed::cli
