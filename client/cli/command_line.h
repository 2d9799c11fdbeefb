#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "moed/bench/calls/bench.h"
#include "moed/client/cpp/client.h"

namespace moed::cli {

enum class Action : uint8_t {
  kOp,     // reads and writes tensors
  kPrint,  // prints its answer
  kHealth,
  kBench,
  kPlace,
};

struct Command {
  const char* name;
  Action action;
  const char* method;  // of moed.v1.Moe, for the first two actions
  const char* summary;
};

// What a shard's routed experts may take. It has one of the two.
struct ShardSize {
  uint64_t bytes = 0;
  double percent = 0;  // of all routed experts
};

// Each list is empty, or has an entry for each shard.
struct PlaceOptions {
  std::vector<ShardSize> sizes;
  std::vector<double> speeds;
};

struct CommandLine {
  std::string text_to_print;  // the answer to --help or --version, which replaces the command
  const Command* command = nullptr;
  std::string server = kDefaultServer;
  std::string model;
  std::optional<int> layer;
  std::vector<std::string> options;
  std::vector<std::string> in;
  std::string out;
  ClientOptions client;
  bench::Options bench;
  PlaceOptions place;
};

// `arguments` leaves out the program's name.
absl::StatusOr<CommandLine> ParseCommandLine(const std::vector<std::string>& arguments);

}  // namespace moed::cli
