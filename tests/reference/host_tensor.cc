#include "moed/tests/reference/host_tensor.h"

#include <cmath>
#include <cstring>

#include "moed/tests/reference/numbers.h"

namespace moed::reference {
namespace {

// A length that the compiler knows makes each case one move.
void CopyElement(void* to, const void* from, int size) {
  if (size == 1) std::memcpy(to, from, 1);
  if (size == 2) std::memcpy(to, from, 2);
  if (size == 4) std::memcpy(to, from, 4);
  if (size == 8) std::memcpy(to, from, 8);
}

}  // namespace

uint64_t BitsAt(const Tensor& tensor, int64_t i) {
  const auto* bytes = static_cast<const unsigned char*>(tensor.data) + i * SizeOf(tensor.dtype);
  uint64_t bits = 0;
  for (int byte = 0; byte < SizeOf(tensor.dtype); ++byte) bits |= uint64_t{bytes[byte]} << 8 * byte;
  return bits;
}

double ValueAt(const Tensor& tensor, int64_t i) { return Decode(tensor.dtype, BitsAt(tensor, i)); }

int64_t IndexAt(const Tensor& tensor, int64_t i) {
  const uint64_t bits = BitsAt(tensor, i);
  return tensor.dtype == DType::kI64 ? static_cast<int64_t>(bits) : static_cast<int32_t>(bits);
}

HostTensor::HostTensor(DType dtype, const Shape& shape)
    : dtype_(dtype), shape_(shape), bytes_(shape.elements() * SizeOf(dtype), '\0') {}

HostTensor::HostTensor(const Tensor& view) : dtype_(view.dtype), shape_(view.shape) {
  if (view.bytes() > 0) bytes_.assign(view.as<char>(), view.bytes());
}

HostTensor HostTensor::Of(DType dtype, const Shape& shape, const std::vector<double>& values) {
  HostTensor tensor(dtype, shape);
  for (int64_t i = 0; i < tensor.size(); ++i) tensor.Set(i, values.at(i));
  return tensor;
}

HostTensor HostTensor::Filled(DType dtype, const Shape& shape, double value) {
  HostTensor tensor(dtype, shape);
  const uint64_t bits = Encode(dtype, value);
  for (int64_t i = 0, size = tensor.size(); i < size; ++i) tensor.SetBits(i, bits);
  return tensor;
}

std::vector<double> HostTensor::Values() const {
  std::vector<double> values;
  values.reserve(size());
  for (int64_t i = 0; i < size(); ++i) values.push_back((*this)[i]);
  return values;
}

void HostTensor::Set(int64_t i, double value) { SetBits(i, Encode(dtype_, value)); }

void HostTensor::SetBits(int64_t i, uint64_t bits) {
  CopyElement(&bytes_.at(i * SizeOf(dtype_)), &bits, SizeOf(dtype_));
}

HostTensor HostTensor::Rows(int64_t first, int64_t count) const {
  Tensor rows = view();
  rows.shape[0] = 1;
  rows.data = rows.as<char>() + first * rows.bytes();
  rows.shape[0] = count;
  return HostTensor(rows);
}

double RelativeError(const HostTensor& got, const HostTensor& want) {
  if (got.shape() != want.shape()) return INFINITY;
  double error = 0;
  double norm = 0;
  for (int64_t i = 0; i < want.size(); ++i) {
    error += (got[i] - want[i]) * (got[i] - want[i]);
    norm += want[i] * want[i];
  }
  return std::sqrt(error / norm);
}

}  // namespace moed::reference
