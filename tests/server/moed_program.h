// The moed program as a child process, with checks of what it says and how it ends.
#pragma once

#include <gtest/gtest.h>

#include <csignal>
#include <string>
#include <vector>

#include "moed/tests/support/process.h"

namespace moed::test {

using Words = std::vector<std::string>;

constexpr const char* kAnyPort = "--listen=127.0.0.1:0";

// As a first argument, this runs the program from the test binary, on the fake device.
constexpr const char* kOnFakeDevice = "--serve-on-fake-device";
constexpr int kLoseDeviceSignal = SIGUSR1;
constexpr int kToggleStallSignal = SIGUSR2;
// A setting of its environment.
constexpr const char* kStartStalled = "MOED_FAKE_STALLED=1";

class Moed : public ServerProcess {
 public:
  // `environment` has NAME=VALUE settings.
  explicit Moed(const Words& arguments, Words environment = {});

  std::string Output() const { return out() + err(); }
  // The first, or a test failure.
  std::string Address();
  // Waits until it logs this, or exits.
  testing::AssertionResult Says(const std::string& text);
  testing::AssertionResult Exits(int code, const std::string& saying);
};

}  // namespace moed::test
