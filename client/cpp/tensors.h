#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "moed/v1/tensor.pb.h"

namespace moed {

// Bytes per element; 0 for a dtype that is unspecified or unknown.
int ElementSize(v1::Dtype dtype);

// The names are those of safetensors, such as "BF16". An unknown one is DTYPE_UNSPECIFIED.
std::string DtypeName(v1::Dtype dtype);
v1::Dtype DtypeNamed(const std::string& name);

// These copy row-major values into a tensor. The server checks that they fill the shape.
v1::Tensor F32Tensor(absl::Span<const int> shape, absl::Span<const float> values);
v1::Tensor Bf16Tensor(absl::Span<const int> shape, absl::Span<const float> values);  // rounds
v1::Tensor F16Tensor(absl::Span<const int> shape, absl::Span<const float> values);   // rounds
v1::Tensor I32Tensor(absl::Span<const int> shape, absl::Span<const int32_t> values);
v1::Tensor I64Tensor(absl::Span<const int> shape, absl::Span<const int64_t> values);
// Takes over little-endian bytes of any dtype.
v1::Tensor RawTensor(v1::Dtype dtype, absl::Span<const int> shape, std::string bytes);

// Only a shape and a dtype, for a tensor whose elements are in CallOptions::inputs.
v1::Tensor EmptyTensor(v1::Dtype dtype, absl::Span<const int> shape);

// The bytes that the shape and dtype call for; -1 for a shape that no memory could hold.
int64_t ByteSize(const v1::Tensor& tensor);

// The values of a tensor of any float dtype, FP8 included, or of any integer dtype or BOOL. They
// may be in `data` or readable. The other kind of dtype, or a wrong number of values, is an error.
// A pair of E2M1 is two floats, or one integer.
absl::StatusOr<std::vector<float>> ToFloats(const v1::Tensor& tensor);
absl::StatusOr<std::vector<int64_t>> ToInts(const v1::Tensor& tensor);

}  // namespace moed
