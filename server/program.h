// The moed program: flags, signals and the exit status.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "moed/server/flags.h"

namespace moed::server {

using GpuOpener = absl::FunctionRef<absl::StatusOr<std::unique_ptr<Device>>(int index)>;

// Opens the device that --device asks for. A GPU must first run a test kernel.
absl::StatusOr<std::unique_ptr<Device>> ChooseDevice(const Flags& flags, const Log& log,
                                                     GpuOpener open_gpu);
// ChooseDevice, with this machine's real GPUs.
absl::StatusOr<std::unique_ptr<Device>> OpenDevice(const Flags& flags, const Log& log);
using DeviceOpener = decltype(&OpenDevice);

// Serves until SIGTERM or SIGINT, or until it can serve no more, and returns the exit status.
// `arguments` leaves out the program's name.
int RunProgram(const std::vector<std::string>& arguments, DeviceOpener open_device);

}  // namespace moed::server
