#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "moed/kernels/core/dtype.h"
#include "moed/models/file.h"

namespace moed {

// A tensor as a file describes it. Its dtype and shape may be beyond what moed takes.
struct StoredTensor {
  std::string dtype;
  std::vector<uint64_t> shape;
  uint64_t offset = 0;  // from the start of the file
  uint64_t bytes = 0;
};

using StoredTensors = std::map<std::string, StoredTensor>;

// kNone for a dtype that moed does not take. F8_E8M0 is read as U8, the byte of its exponent.
DType StoredDtype(std::string_view name);

// Checks the whole format: the tensors must fit their shapes and cover the data exactly.
absl::StatusOr<StoredTensors> ParseSafetensors(std::string_view bytes);
// The same from a file's header and size alone. An error starts with its path.
absl::StatusOr<StoredTensors> ReadSafetensorsHeader(const File& file);

// A checked file with its bytes: a read-only mapping, or all that a pipe gave.
class SafetensorsFile {
 public:
  // An error starts with the path.
  static absl::StatusOr<SafetensorsFile> Open(const std::string& path);

  const StoredTensors& tensors() const { return tensors_; }
  // Lasts as long as this object or a copy of it.
  std::string_view DataOf(const StoredTensor& tensor) const {
    return {start_.get() + tensor.offset, tensor.bytes};
  }

 private:
  std::shared_ptr<const char> start_;
  StoredTensors tensors_;
};

}  // namespace moed
