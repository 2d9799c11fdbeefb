// Any bytes as a safetensors file, through to the values of its tensors.

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <string>

#include "moed/client/cli/safetensors.h"
#include "moed/client/cpp/tensors.h"
#include "moed/tests/fuzz/require.h"

namespace moed::fuzz {
namespace {

void ReadAsSafetensors(const std::string& bytes) {
  auto tensors = ParseSafetensors(bytes);
  if (!tensors.ok()) {
    Require(absl::IsInvalidArgument(tensors.status()), "INVALID_ARGUMENT",
            tensors.status().ToString());
    return;
  }
  uint64_t covered = 0;
  std::memcpy(&covered, bytes.data(), sizeof(covered));
  covered += sizeof(covered);
  for (auto& [name, stored] : *tensors) {
    covered += stored.bytes;
    const auto tensor = cli::ToTensor(stored, bytes.substr(stored.offset, stored.bytes));
    if (!tensor.ok()) continue;
    const auto floats = ToFloats(*tensor);
    const auto ints = ToInts(*tensor);
    if (!floats.ok() && !ints.ok()) continue;
    const size_t values = floats.ok() ? floats->size() : ints->size();
    Require(values * ElementSize(tensor->dtype()) == tensor->data().size(),
            "a value for each element", name);
  }
  Require(covered == bytes.size(), "the header and the tensors to make up the file");
}

}  // namespace
}  // namespace moed::fuzz

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  std::string bytes(reinterpret_cast<const char*>(data), size);
  moed::fuzz::ReadAsSafetensors(bytes);

  // Most edits of the header change its size. Mend that, so that they get past the first check.
  const size_t end = bytes.find("}}");
  if (end == std::string::npos || end < sizeof(uint64_t)) return 0;
  const uint64_t header_size = end + 2 - sizeof(uint64_t);
  std::memcpy(bytes.data(), &header_size, sizeof(header_size));
  moed::fuzz::ReadAsSafetensors(bytes);
  return 0;
}
