#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "moed/kernels/core/role.h"
#include "moed/kernels/core/tensor.h"

namespace moed::reference {

// Element `i` of a tensor in host memory.
uint64_t BitsAt(const Tensor& tensor, int64_t i);
double ValueAt(const Tensor& tensor, int64_t i);
int64_t IndexAt(const Tensor& tensor, int64_t i);  // of I32 or I64
// The same for a tensor that may be absent.
inline double ValueOr(const Tensor& tensor, int64_t i, double absent) {
  return tensor ? ValueAt(tensor, i) : absent;
}

// A tensor that owns its memory.
class HostTensor {
 public:
  HostTensor() = default;
  HostTensor(DType dtype, const Shape& shape);  // zeros
  explicit HostTensor(const Tensor& view);      // a copy

  static HostTensor Of(DType dtype, const Shape& shape, const std::vector<double>& values);
  static HostTensor Filled(DType dtype, const Shape& shape, double value);

  DType dtype() const { return dtype_; }
  const Shape& shape() const { return shape_; }
  int64_t size() const { return shape_.elements(); }
  std::string& bytes() { return bytes_; }
  const std::string& bytes() const { return bytes_; }
  Tensor view() const { return {bytes_.data(), dtype_, shape_}; }

  double operator[](int64_t i) const { return ValueAt(view(), i); }
  int64_t Index(int64_t i) const { return IndexAt(view(), i); }
  std::vector<double> Values() const;
  void Set(int64_t i, double value);  // rounds as Encode does
  void SetBits(int64_t i, uint64_t bits);

  // A copy of `count` entries of the first axis.
  HostTensor Rows(int64_t first, int64_t count) const;

  bool operator==(const HostTensor&) const = default;

 private:
  DType dtype_ = DType::kNone;
  Shape shape_;
  std::string bytes_;
};

// Tensors under the names of an op's fields.
using Tensors = std::map<std::string, HostTensor, std::less<>>;

// An op's Inputs that view `tensors`, which must outlive them. Other names are ignored.
template <class Op>
typename Op::Inputs InputsOf(const Tensors& tensors) {
  typename Op::Inputs inputs;
  Op::Inputs::Visit(inputs, [&](std::string_view name, Tensor& tensor, Role) {
    if (const auto found = tensors.find(name); found != tensors.end()) {
      tensor = found->second.view();
    }
  });
  return inputs;
}

// The norm of the difference over the norm of `want`; infinite for another shape.
double RelativeError(const HostTensor& got, const HostTensor& want);

}  // namespace moed::reference
