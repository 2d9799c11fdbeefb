// Reads and makes the tensors of NumPy and PyTorch through DLPack, without their headers.
#pragma once

#include <array>
#include <string>
#include <string_view>

#include "moed/kernels/core/context.h"
#include "moed/kernels/core/tensor.h"
#include "moed/python/native/python.h"

namespace moed::python {

// Names are those of NumPy and PyTorch, such as "bfloat16". An unknown one gives kNone.
inline const char* DTypeName(DType dtype) { return InfoOf(dtype).python_name; }
DType DTypeNamed(std::string_view name);

nb::object ShapeTuple(const Shape& shape);

struct Device {
  DeviceKind kind = DeviceKind::kCpu;
  int index = 0;

  bool operator==(const Device&) const = default;
  std::string ToString() const;
};

struct View {
  Tensor tensor;
  Device device;
  bool contiguous = true;  // and not a negated view, so that its memory holds its values in order
  bool writable = true;
};

// The native side of moed._frameworks.Framework. Errors start with `field`.
class Framework {
 public:
  static const Framework& Of(const char* field, nb::handle tensor);

  explicit Framework(nb::object description);

  View ViewOf(const char* field, nb::handle tensor) const;
  nb::object Contiguous(nb::handle tensor) const;
  // A new tensor beside `neighbour`, which is on `device`.
  nb::object Allocate(DType dtype, const Shape& shape, nb::handle neighbour, Device device,
                      bool zeroed) const;
  // Only for a framework that has tensors on a GPU.
  CUstream_st* CurrentStream(int device) const;

  bool overrides_ops() const { return overrides_ops_; }
  bool IsNegated(nb::handle tensor) const;
  bool NeedsGradient(nb::handle tensor) const;
  // Whether ops on `tensor` are being recorded, or only their shapes worked out.
  bool IsTraced(nb::handle tensor) const;

 private:
  struct ExchangeApi;

  nb::object description_;
  nb::object empty_;
  nb::object quick_empty_on_cpu_;
  nb::object quick_empty_on_cuda_;
  nb::object is_negated_;
  nb::object is_grad_enabled_;
  nb::tuple recorders_;
  bool overrides_ops_;
  const ExchangeApi* exchange_ = nullptr;
  mutable std::array<nb::object, kOpDTypes.size() + 1> dtypes_;  // filled on use
};

}  // namespace moed::python
