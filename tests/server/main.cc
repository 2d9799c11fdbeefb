// Runs the tests, or for some of them the moed program on a device that signals can break.
#include <gtest/gtest.h>

#include <csignal>
#include <cstdlib>
#include <thread>

#include "moed/common/grpc_versions.h"
#include "moed/server/program.h"
#include "moed/tests/server/fake_device.h"
#include "moed/tests/server/moed_program.h"

namespace moed::test {
namespace {

void ObeySignals(const sigset_t& signals, FakeControls& controls, const server::Log& log) {
  for (int signal = 0; sigwait(&signals, &signal) == 0;) {
    if (signal == kLoseDeviceSignal) controls.lost = true;
    if (signal == kToggleStallSignal) controls.Stall(!controls.stalled);
    log.Write(server::LogLevel::kInfo, "obeyed the signal");
  }
}

absl::StatusOr<std::unique_ptr<server::Device>> OpenBreakableDevice(const server::Flags& /*flags*/,
                                                                    const server::Log& log) {
  static FakeControls controls;
  controls.Stall(std::getenv("MOED_FAKE_STALLED") != nullptr);
  sigset_t signals;
  sigemptyset(&signals);
  sigaddset(&signals, kLoseDeviceSignal);
  sigaddset(&signals, kToggleStallSignal);
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);
  std::thread(ObeySignals, signals, std::ref(controls), log).detach();
  return OpenFakeDevice(controls);
}

}  // namespace
}  // namespace moed::test

int main(int argc, char** argv) {
  if (argc > 1 && std::string(argv[1]) == moed::test::kOnFakeDevice) {
    return moed::server::RunProgram({argv + 2, argv + argc}, moed::test::OpenBreakableDevice);
  }
  moed::grpc_versions::ChooseExperiments();
  testing::InitGoogleTest(&argc, argv);
  return RUN_ALL_TESTS();
}
