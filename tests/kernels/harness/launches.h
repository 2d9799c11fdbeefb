// Finds out which CUDA kernels a call launches, without a GPU and without running them.
#pragma once

#include <set>
#include <string>
#include <vector>

#include "moed/tests/kernels/harness/execute.h"

namespace moed::test {

// Each kernel of the program with its template arguments, such as "DotKernel<float, true>". An
// enum's value is spelled as a cast, "(Fan)1". A build without CUDA has no kernels.
std::set<std::string> AllKernels();

// Takes calls as a GPU would, but only notes the kernels that they launch.
class LaunchRecorder final : public Device {
 public:
  // For the call's default outputs, with every tensor aligned.
  template <class Op>
  static std::vector<std::string> KernelsOf(const Case<Op>& call) {
    LaunchRecorder recorder;
    // Nothing writes the outputs, so the harness's checks of them fail.
    test::Execute(recorder, call, {.wanted = Wanted::kDefault}).IgnoreError();
    return recorder.launched_;
  }

  const char* Name(Mode /*mode*/) const override { return "recorded"; }
  char* Arena(size_t bytes) override;
  absl::Status Copy(void* to, const void* from, size_t bytes) override;
  absl::Status Execute(Mode mode, const Work& work) override;

 private:
  std::vector<std::string> launched_;
};

}  // namespace moed::test
