#pragma once

#include <cstdint>
#include <span>
#include <string>

#include "absl/status/statusor.h"
#include "moed/server/log.h"
#include "moed/server/server.h"

namespace moed::server {

struct DeviceChoice {
  enum class Kind : uint8_t { kAuto, kCpu, kCuda };

  Kind kind = Kind::kAuto;
  int index = 0;  // of the GPU
};

struct Flags {
  ServerOptions server;
  DeviceChoice device;
  int threads = 0;
  LogLevel log_level = LogLevel::kInfo;
  LogFormat log_format = LogFormat::kText;
  std::string text_to_print;  // the answer to --help or --version, which replaces serving
};

// `arguments` leaves out the program's name. A value follows `=` or is the next argument.
absl::StatusOr<Flags> ParseFlags(std::span<const std::string> arguments);

}  // namespace moed::server
