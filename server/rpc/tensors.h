// Between the API's tensors and the library's views.
#pragma once

#include <cstdint>
#include <string>

#include "absl/status/status.h"
#include "moed/kernels/core/tensor.h"
#include "moed/server/rpc/wire.h"
#include "moed/server/runtime/lanes/op_call.h"
#include "moed/v1/tensor.pb.h"

namespace moed::server {

bool IsReadable(const v1::Tensor& message);

// Checks an input, and sets its tensor and its source. That is in the request, or in `storage`
// where readable values had to be converted, and is left empty for a tensor in a buffer.
absl::Status ReadTensor(const v1::Tensor& message, const Incoming& request, std::string& storage,
                        Field& input);

// The most bytes that the tensor takes in a response.
uint64_t WireBytes(const Tensor& tensor, bool readable);

// A v1::Tensor of these bytes.
Bytes EncodeTensor(const Tensor& tensor, Bytes data, bool readable);
Bytes EncodeTensor(const Tensor& tensor, const v1::BufferSlice& slice);

}  // namespace moed::server
