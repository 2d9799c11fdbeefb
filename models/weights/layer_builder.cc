#include "moed/models/weights/layer_builder.h"

#include <algorithm>
#include <tuple>

#include "absl/strings/str_join.h"
#include "moed/models/errors.h"

namespace moed::internal {

const IndexedTensor* LayerBuilder::Find(const std::string& name) const {
  const auto found = tensors_.find(name);
  return found == tensors_.end() ? nullptr : &found->second;
}

const IndexedTensor* LayerBuilder::Take(const std::string& name, const std::vector<int64_t>& shape,
                                        const DtypeNames& dtypes) {
  const IndexedTensor* tensor = Find(name);
  if (tensor == nullptr) {
    Reject(name, "is missing");
  } else if (std::ranges::count(dtypes, tensor->dtype) == 0) {
    const std::vector<std::string> expected(dtypes.begin(), dtypes.end());
    Reject(name,
           absl::StrCat("is ", tensor->dtype, ", expected ", absl::StrJoin(expected, " or ")));
  } else if (tensor->shape != std::vector<uint64_t>(shape.begin(), shape.end())) {
    Reject(name, absl::StrCat("has shape [", absl::StrJoin(tensor->shape, ", "), "], expected [",
                              absl::StrJoin(shape, ", "), "] by config.json"));
  }
  read_.insert(tensor);
  return status_.ok() ? tensor : nullptr;
}

void LayerBuilder::Leave(const std::string& start) {
  for (auto it = tensors_.lower_bound(start); it != tensors_.end() && it->first.starts_with(start);
       ++it) {
    read_.insert(&it->second);
  }
}

void LayerBuilder::RejectUnread(const std::string& start) {
  for (auto it = tensors_.lower_bound(start); it != tensors_.end() && it->first.starts_with(start);
       ++it) {
    // Some models save empty matrices where they have no shared expert.
    if (!read_.contains(&it->second) && it->second.bytes > 0) {
      Reject(it->first, "is part of the MoE block, but moed would not read it");
    }
  }
}

Tensor LayerBuilder::Allocate(DType dtype, const Shape& shape) {
  const Tensor tensor(reinterpret_cast<void*>(bytes_), dtype, shape);
  constexpr size_t kAlignment = CheckpointLayer::kAlignment;
  bytes_ += (tensor.bytes() + kAlignment - 1) / kAlignment * kAlignment;
  return tensor;
}

void LayerBuilder::Reject(const std::string& name, const std::string& problem) {
  const IndexedTensor* tensor = Find(name);
  status_.Update(
      Invalid(tensor != nullptr ? tensor->file->path() : folder_, ": tensor ", name, " ", problem));
}

std::vector<MatrixCopy> LayerBuilder::SortedCopies() && {
  std::ranges::sort(copies_, {}, [](const MatrixCopy& copy) {
    return std::tuple(reinterpret_cast<uintptr_t>(copy.source.file), copy.source.from);
  });
  return std::move(copies_);
}

}  // namespace moed::internal
