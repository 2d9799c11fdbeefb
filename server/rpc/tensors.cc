#include "moed/server/rpc/tensors.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <utility>

#include "absl/strings/str_cat.h"
#include "moed/kernels/core/status_macros.h"
#include "moed/server/rpc/values.h"

namespace moed::server {
namespace {

static_assert(std::endian::native == std::endian::little, "`data` is used without swapping bytes");
static_assert(kOpDTypes.size() == v1::Dtype_MAX, "the API numbers the dtypes as DType does");

using google::protobuf::RepeatedField;

constexpr int64_t kMaxElements = int64_t{1} << 56;  // so that sizes in bytes can be added up
constexpr int kLongestVarint = 10;
constexpr int kTensorOverhead = 64;  // tags, lengths, shape and dtype

template <class... Parts>
absl::Status Invalid(std::string_view name, const Parts&... parts) {
  return absl::InvalidArgumentError(absl::StrCat(std::string(name), parts...));
}

absl::StatusOr<Shape> ReadShape(std::string_view name, const RepeatedField<int32_t>& sizes) {
  if (sizes.size() > Shape::kMaxRank) {
    return Invalid(name, ".shape: has ", sizes.size(), " sizes, but the most is ", Shape::kMaxRank);
  }
  std::array<int64_t, Shape::kMaxRank> dims{};
  std::copy(sizes.begin(), sizes.end(), dims.begin());
  const Shape shape(std::span(dims.data(), sizes.size()));
  int64_t extent = 1;
  for (const int64_t size : shape) {
    if (size < 0) return Invalid(name, ".shape: ", shape.ToString(), " has a negative size");
    if (size > kMaxElements / extent) {
      return Invalid(name, ".shape: ", shape.ToString(), " has too many elements");
    }
    extent *= std::max<int64_t>(size, 1);
  }
  return shape;
}

// On the wire, an empty `floats` looks like an empty `ints`, so only the role can tell.
DType DTypeOfEmpty(Role role) {
  if (Has(role, Role::kMask)) return DType::kBool;
  return Has(role, Role::kIndices) ? DType::kI32 : DType::kF32;
}

absl::StatusOr<DType> ReadDType(const Field& input, const v1::Tensor& message) {
  const std::string_view name = input.name;
  if (!v1::Dtype_IsValid(message.dtype())) {
    return Invalid(name, ".dtype: ", static_cast<int>(message.dtype()), " is not a value of Dtype");
  }
  if (message.dtype() != v1::DTYPE_UNSPECIFIED) return static_cast<DType>(message.dtype());
  if (!message.data().empty()) return Invalid(name, ".dtype: is missing, but `data` needs one");
  if (message.has_buffer()) return Invalid(name, ".dtype: is missing, but `buffer` needs one");
  if (!message.floats().empty()) return DType::kF32;
  return message.ints().empty() ? DTypeOfEmpty(input.role) : DType::kI32;
}

absl::Status CheckOneSource(std::string_view name, const v1::Tensor& message) {
  const std::array sources = {!message.data().empty(), !message.floats().empty(),
                              !message.ints().empty(), message.has_buffer()};
  if (std::ranges::count(sources, true) <= 1) return absl::OkStatus();
  return Invalid(name, ": has more than one of data, floats, ints and buffer");
}

// `native` is the dtype that `values` has in memory.
template <class Value>
absl::Status ReadValues(const RepeatedField<Value>& values, DType native, std::string& storage,
                        Field& input) {
  const std::string_view name = input.name;
  const Tensor& tensor = *input.tensor;
  if (values.size() != tensor.shape.elements()) {
    return Invalid(name, ": has ", values.size(), " values, but shape ", tensor.shape.ToString(),
                   " needs ", tensor.shape.elements());
  }
  if (tensor.dtype == native) {
    input.source.emplace_back(reinterpret_cast<const char*>(values.data()), tensor.bytes());
    return absl::OkStatus();
  }
  storage.resize(tensor.bytes());
  input.source.emplace_back(storage);
  for (int64_t i = 0; i < values.size(); ++i) {
    if (!StoreValue(values[i], tensor.dtype, storage.data() + i * SizeOf(tensor.dtype))) {
      return Invalid(name, ": value ", values[i], " at index ", i, " does not fit ",
                     std::string(NameOf(tensor.dtype)));
    }
  }
  return absl::OkStatus();
}

absl::Status CheckDataSize(const Field& input) {
  const Tensor& tensor = *input.tensor;
  const auto size = static_cast<int64_t>(TotalSize(input.source));
  if (size == tensor.bytes()) return absl::OkStatus();
  return Invalid(input.name, ": has ", size, " bytes, but ", std::string(NameOf(tensor.dtype)), " ",
                 tensor.shape.ToString(), " needs ", tensor.bytes());
}

v1::Tensor HeaderOf(const Tensor& tensor) {
  v1::Tensor message;
  message.set_dtype(static_cast<v1::Dtype>(tensor.dtype));
  for (const int64_t size : tensor.shape) message.add_shape(static_cast<int32_t>(size));
  return message;
}

// False, leaving no values, when one would change.
template <class Value>
bool WriteValues(const Tensor& tensor, const std::string& data, DType native,
                 RepeatedField<Value>& values) {
  values.Reserve(static_cast<int>(tensor.shape.elements()));
  for (size_t at = 0; at < data.size(); at += SizeOf(tensor.dtype)) {
    const double exact = LoadValue(tensor.dtype, data.data() + at);
    Value value{};
    if (!StoreValue(exact, native, reinterpret_cast<char*>(&value)) ||
        (value != exact && !std::isnan(exact))) {
      values.Clear();
      return false;
    }
    values.Add(value);
  }
  return true;
}

}  // namespace

bool IsReadable(const v1::Tensor& message) {
  return !message.floats().empty() || !message.ints().empty();
}

absl::Status ReadTensor(const v1::Tensor& message, const Incoming& request, std::string& storage,
                        Field& input) {
  MOED_RETURN_IF_ERROR(CheckOneSource(input.name, message));
  MOED_ASSIGN_OR_RETURN(input.tensor->shape, ReadShape(input.name, message.shape()));
  MOED_ASSIGN_OR_RETURN(input.tensor->dtype, ReadDType(input, message));
  if (message.has_buffer()) return absl::OkStatus();
  if (!message.floats().empty()) return ReadValues(message.floats(), DType::kF32, storage, input);
  if (!message.ints().empty()) return ReadValues(message.ints(), DType::kI32, storage, input);
  input.source = request.Data(message.data());
  return CheckDataSize(input);
}

uint64_t WireBytes(const Tensor& tensor, bool readable) {
  if (!readable) return kTensorOverhead + tensor.bytes();
  const int each = IsFloating(tensor.dtype) ? std::max(4, SizeOf(tensor.dtype)) : kLongestVarint;
  return kTensorOverhead + tensor.shape.elements() * each;
}

Bytes EncodeTensor(const Tensor& tensor, Bytes data, bool readable) {
  v1::Tensor message = HeaderOf(tensor);
  if (readable) {
    readable = IsFloating(tensor.dtype)
                   ? WriteValues(tensor, data.ToString(), DType::kF32, *message.mutable_floats())
                   : WriteValues(tensor, data.ToString(), DType::kI32, *message.mutable_ints());
  }
  Bytes encoded = Serialize(message);
  if (!readable && data.size() > 0) {
    AppendField(v1::Tensor::kDataFieldNumber, std::move(data), encoded);
  }
  return encoded;
}

Bytes EncodeTensor(const Tensor& tensor, const v1::BufferSlice& slice) {
  Bytes encoded = Serialize(HeaderOf(tensor));
  AppendField(v1::Tensor::kBufferFieldNumber, Serialize(slice), encoded);
  return encoded;
}

}  // namespace moed::server
