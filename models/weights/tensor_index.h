#pragma once

#include <deque>
#include <functional>
#include <map>
#include <string>

#include "absl/status/status.h"
#include "moed/models/file.h"
#include "moed/models/safetensors.h"

namespace moed::internal {

struct IndexedTensor : StoredTensor {
  const File* file = nullptr;
};

// Every tensor of a checkpoint, and the open files that hold them.
class TensorIndex {
 public:
  using Tensors = std::map<std::string, IndexedTensor, std::less<>>;

  TensorIndex() = default;
  TensorIndex(const TensorIndex&) = delete;
  TensorIndex& operator=(const TensorIndex&) = delete;

  // Reads the folder's index, if it has one, and the files' headers.
  absl::Status Open(const std::string& folder);

  const Tensors& tensors() const { return tensors_; }
  const std::deque<File>& files() const { return files_; }

 private:
  absl::Status AddFile(const std::string& path);
  absl::Status AddShards(const std::string& folder);

  std::deque<File> files_;  // which never moves an element
  Tensors tensors_;
};

}  // namespace moed::internal
