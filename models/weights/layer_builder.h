#pragma once

#include <cstdint>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "moed/models/config/quantization.h"
#include "moed/models/weights/copies.h"
#include "moed/models/weights/tensor_index.h"

namespace moed::internal {

// The dtypes that a stored tensor may have.
using DtypeNames = std::vector<std::string_view>;
inline DtypeNames FloatDtypes() { return {"BF16", "F16", "F32"}; }

// Lays out one layer's block, and lists the copies that fill it. As in Settings, the first problem
// is kept in status(), so that its callers read as straight code.
class LayerBuilder {
 public:
  LayerBuilder(const TensorIndex& index, std::string folder, const QuantizationConfig& quantization)
      : tensors_(index.tensors()), folder_(std::move(folder)), quantization_(quantization) {}

  const QuantizationConfig& quantization() const { return quantization_; }

  // Null where there is no such tensor.
  const IndexedTensor* Find(const std::string& name) const;
  // The same, but checks the tensor and counts it as read. Null is then an error.
  const IndexedTensor* Take(const std::string& name, const std::vector<int64_t>& shape,
                            const DtypeNames& dtypes);
  // Lets the tensors whose names start so go unread.
  void Leave(const std::string& start);
  void LeaveOne(const std::string& name) { read_.insert(Find(name)); }
  // Any other tensor whose name starts so would change the answer in a way that moed does not know.
  void RejectUnread(const std::string& start);

  Tensor Allocate(DType dtype, const Shape& shape);
  void Add(MatrixCopy copy) { copies_.push_back(std::move(copy)); }

  // Starts the error with the tensor's file, or with the folder where there is no such tensor.
  void Reject(const std::string& name, const std::string& problem);

  const absl::Status& status() const { return status_; }
  size_t bytes() const { return bytes_; }
  // In the order of the files' bytes, which a disk reads fastest.
  std::vector<MatrixCopy> SortedCopies() &&;

 private:
  const TensorIndex::Tensors& tensors_;
  std::string folder_;
  QuantizationConfig quantization_;
  std::set<const IndexedTensor*> read_;
  std::vector<MatrixCopy> copies_;
  size_t bytes_ = 0;
  absl::Status status_;
};

}  // namespace moed::internal
