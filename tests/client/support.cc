#include "moed/tests/client/support.h"

#include "moed/client/cli/safetensors.h"

namespace moed::client_tests {

testing::AssertionResult HasError(const absl::Status& status, absl::StatusCode code,
                                  const std::string& words) {
  const bool matches = status.code() == code && status.message().find(words) != std::string::npos;
  return testing::AssertionResult(matches) << "the status is " << status;
}

Tensors LoadTensors(const std::string& path) {
  Tensors tensors;
  const SafetensorsFile file = Value(SafetensorsFile::Open(path));
  for (const auto& [name, stored] : file.tensors()) {
    tensors[name] = Value(cli::ToTensor(stored, file.DataOf(stored)));
  }
  return tensors;
}

std::string Scratch::Save(const std::string& name, const Tensors& tensors) const {
  std::map<std::string, const v1::Tensor*> pointers;
  for (const auto& [key, tensor] : tensors) pointers[key] = &tensor;
  EXPECT_EQ(cli::WriteSafetensors(Path(name), pointers), absl::OkStatus());
  return Path(name);
}

std::string SafetensorsBytes(const std::string& header, const std::string& data) {
  const uint64_t size = header.size();
  return std::string(reinterpret_cast<const char*>(&size), sizeof(size)) + header + data;
}

Outcome RunProgram(std::vector<std::string> arguments) {
  Process process(std::move(arguments));
  return {process.Wait(), process.out(), process.err()};
}

Outcome RunMoectl(std::vector<std::string> arguments) {
  arguments.insert(arguments.begin(), ProgramPath("moectl"));
  return RunProgram(std::move(arguments));
}

testing::AssertionResult Succeeded(const Outcome& outcome) {
  return testing::AssertionResult(outcome.status == 0) << "exit status " << outcome.status << "\n"
                                                       << outcome.out << outcome.err;
}

testing::AssertionResult FailedWith(const Outcome& outcome, const std::string& words) {
  const bool matches = outcome.status == 1 && outcome.err.find(words) != std::string::npos;
  return testing::AssertionResult(matches)
         << "exit status " << outcome.status << ": " << outcome.err;
}

}  // namespace moed::client_tests
