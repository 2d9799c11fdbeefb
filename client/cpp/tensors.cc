#include "moed/client/cpp/tensors.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <functional>
#include <limits>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/strip.h"
#include "moed/kernels/core/arrays.h"
#include "moed/kernels/core/dtype.h"

namespace moed {
namespace {

static_assert(std::endian::native == std::endian::little, "tensors are copied without swapping");

constexpr float kNan = std::numeric_limits<float>::quiet_NaN();

template <typename T>
std::string BytesOf(absl::Span<const T> values) {
  return {reinterpret_cast<const char*>(values.data()), values.size() * sizeof(T)};
}

uint16_t RoundToBf16(float value) {
  if (std::isnan(value)) return 0x7FC0;
  const auto bits = std::bit_cast<uint32_t>(value);
  return (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16;
}

uint16_t RoundToF16(float value) {
  const uint16_t sign = std::signbit(value) ? 0x8000 : 0;
  const float magnitude = std::abs(value);
  if (std::isnan(value)) return 0x7E00;
  if (magnitude >= 65520) return sign | 0x7C00;
  // Beside 0.5, F32 has the spacing of F16's subnormal values, so the sum does the rounding.
  if (magnitude < 0x1p-14F) return sign | (std::bit_cast<uint32_t>(magnitude + 0.5F) & 0x7FF);
  const uint32_t bits = std::bit_cast<uint32_t>(magnitude) - ((127 - 15) << 23);
  return sign | ((bits + 0xFFF + ((bits >> 13) & 1)) >> 13);
}

float WidenBf16(uint16_t bits) { return std::bit_cast<float>(uint32_t{bits} << 16); }

// The value of a small float, taking its largest exponent as an ordinary one.
float WidenFinite(uint32_t bits, int exponent_bits, int fraction_bits) {
  const uint32_t one = 1U << fraction_bits;
  const int exponent = (bits >> fraction_bits) & ((1 << exponent_bits) - 1);
  const int bias = (1 << (exponent_bits - 1)) - 1;
  const float significand = (bits & (one - 1)) + (exponent == 0 ? 0 : one);
  const float magnitude = std::ldexp(significand, std::max(exponent, 1) - bias - fraction_bits);
  return (bits >> (exponent_bits + fraction_bits)) != 0 ? -magnitude : magnitude;
}

float WidenF16(uint16_t bits) {
  const float value = WidenFinite(bits, 5, 10);
  if ((bits & 0x7C00) != 0x7C00) return value;
  return (bits & 0x3FF) != 0 ? kNan : value * std::numeric_limits<float>::infinity();
}

float WidenE5m2(uint8_t bits) { return WidenF16(bits << 8); }

float WidenE4m3(uint8_t bits) { return (bits & 0x7F) == 0x7F ? kNan : WidenFinite(bits, 4, 3); }

absl::Status CheckFillsShape(const v1::Tensor& tensor, double values) {
  double elements = 1;  // a double cannot overflow here, and is exact for any real tensor
  for (const int size : tensor.shape()) elements *= size;
  if (values == elements) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrCat("the tensor holds ", values,
                                                 " values, but its shape is [",
                                                 absl::StrJoin(tensor.shape(), ", "), "]"));
}

template <typename Value, typename Stored, typename Widen = std::identity>
absl::StatusOr<std::vector<Value>> Decode(const v1::Tensor& tensor, Widen widen = {}) {
  const std::string& bytes = tensor.data();
  const double count = static_cast<double>(bytes.size()) / sizeof(Stored);
  if (absl::Status status = CheckFillsShape(tensor, count); !status.ok()) return status;
  std::vector<Value> values(bytes.size() / sizeof(Stored));
  for (size_t i = 0; i < values.size(); ++i) {
    Stored stored;
    std::memcpy(&stored, bytes.data() + i * sizeof(Stored), sizeof(Stored));
    values[i] = widen(stored);  // NOLINT(bugprone-signed-char-misuse): I8 is a number
  }
  return values;
}

template <typename Value, typename Field>
absl::StatusOr<std::vector<Value>> CopyReadable(const v1::Tensor& tensor, const Field& field) {
  if (absl::Status status = CheckFillsShape(tensor, field.size()); !status.ok()) return status;
  return std::vector<Value>(field.begin(), field.end());
}

absl::StatusOr<std::vector<float>> WidenE2m1Pairs(const v1::Tensor& tensor) {
  const absl::StatusOr<std::vector<int64_t>> pairs = ToInts(tensor);
  if (!pairs.ok()) return pairs.status();
  std::vector<float> values;
  values.reserve(2 * pairs->size());
  for (const int64_t pair : *pairs) {
    for (const int shift : {0, 4}) values.push_back(WidenFinite(pair >> shift & 0xF, 2, 1));
  }
  return values;
}

absl::Status WrongKind(const v1::Tensor& tensor, const char* expected) {
  return absl::InvalidArgumentError(
      absl::StrCat("the tensor's dtype is ", DtypeName(tensor.dtype()), ", expected ", expected));
}

}  // namespace

// The API numbers the dtypes as DType does.
int ElementSize(v1::Dtype dtype) {
  return v1::Dtype_IsValid(dtype) ? SizeOf(static_cast<DType>(dtype)) : 0;
}

std::string DtypeName(v1::Dtype dtype) {
  return std::string(absl::StripPrefix(v1::Dtype_Name(dtype), "DTYPE_"));
}

v1::Dtype DtypeNamed(const std::string& name) { return static_cast<v1::Dtype>(DTypeNamed(name)); }

v1::Tensor F32Tensor(absl::Span<const int> shape, absl::Span<const float> values) {
  return RawTensor(v1::DTYPE_F32, shape, BytesOf(values));
}

v1::Tensor Bf16Tensor(absl::Span<const int> shape, absl::Span<const float> values) {
  std::vector<uint16_t> rounded(values.size());
  std::ranges::transform(values, rounded.begin(), RoundToBf16);
  return RawTensor(v1::DTYPE_BF16, shape, BytesOf<uint16_t>(rounded));
}

v1::Tensor F16Tensor(absl::Span<const int> shape, absl::Span<const float> values) {
  std::vector<uint16_t> rounded(values.size());
  std::ranges::transform(values, rounded.begin(), RoundToF16);
  return RawTensor(v1::DTYPE_F16, shape, BytesOf<uint16_t>(rounded));
}

v1::Tensor I32Tensor(absl::Span<const int> shape, absl::Span<const int32_t> values) {
  return RawTensor(v1::DTYPE_I32, shape, BytesOf(values));
}

v1::Tensor I64Tensor(absl::Span<const int> shape, absl::Span<const int64_t> values) {
  return RawTensor(v1::DTYPE_I64, shape, BytesOf(values));
}

v1::Tensor RawTensor(v1::Dtype dtype, absl::Span<const int> shape, std::string bytes) {
  v1::Tensor tensor = EmptyTensor(dtype, shape);
  tensor.set_data(std::move(bytes));
  return tensor;
}

v1::Tensor EmptyTensor(v1::Dtype dtype, absl::Span<const int> shape) {
  v1::Tensor tensor;
  tensor.set_dtype(dtype);
  tensor.mutable_shape()->Add(shape.begin(), shape.end());
  return tensor;
}

int64_t ByteSize(const v1::Tensor& tensor) {
  int64_t bytes = ElementSize(tensor.dtype());
  for (const int size : tensor.shape()) {
    if (size < 0 || __builtin_mul_overflow(bytes, size, &bytes)) return -1;
  }
  return bytes;
}

absl::StatusOr<std::vector<float>> ToFloats(const v1::Tensor& tensor) {
  if (!tensor.floats().empty()) return CopyReadable<float>(tensor, tensor.floats());
  switch (tensor.dtype()) {
    case v1::DTYPE_F64:
      return Decode<float, double>(tensor);
    case v1::DTYPE_F32:
      return Decode<float, float>(tensor);
    case v1::DTYPE_BF16:
      return Decode<float, uint16_t>(tensor, WidenBf16);
    case v1::DTYPE_F16:
      return Decode<float, uint16_t>(tensor, WidenF16);
    case v1::DTYPE_F8_E4M3:
      return Decode<float, uint8_t>(tensor, WidenE4m3);
    case v1::DTYPE_F8_E5M2:
      return Decode<float, uint8_t>(tensor, WidenE5m2);
    case v1::DTYPE_F8_E8M0:
      return Decode<float, uint8_t>(tensor, internal::E8m0ToFloat);
    case v1::DTYPE_F4_E2M1_X2:
      return WidenE2m1Pairs(tensor);
    default:
      return WrongKind(tensor, "a float dtype");
  }
}

absl::StatusOr<std::vector<int64_t>> ToInts(const v1::Tensor& tensor) {
  if (!tensor.ints().empty()) return CopyReadable<int64_t>(tensor, tensor.ints());
  switch (tensor.dtype()) {
    case v1::DTYPE_I64:
      return Decode<int64_t, int64_t>(tensor);
    case v1::DTYPE_I32:
      return Decode<int64_t, int32_t>(tensor);
    case v1::DTYPE_I16:
      return Decode<int64_t, int16_t>(tensor);
    case v1::DTYPE_I8:
      return Decode<int64_t, int8_t>(tensor);
    case v1::DTYPE_U8:
    case v1::DTYPE_BOOL:
    case v1::DTYPE_F4_E2M1_X2:
      return Decode<int64_t, uint8_t>(tensor);
    default:
      return WrongKind(tensor, "an integer dtype");
  }
}

}  // namespace moed
