#include "moed/client/cpp/transport/narrow_ids.h"

#include <algorithm>
#include <vector>

#include "absl/strings/str_cat.h"
#include "moed/client/cpp/tensors.h"

namespace moed::transport {
namespace {

// Ids in a server's buffer are left alone, because the client cannot rewrite them.
bool IsNarrow(const v1::Tensor& tensor) {
  const v1::Dtype dtype = tensor.dtype();
  return (dtype == v1::DTYPE_I8 || dtype == v1::DTYPE_U8 || dtype == v1::DTYPE_I16) &&
         !tensor.has_buffer();
}

}  // namespace

bool HasNarrowIds(const Method& method, const Message& request) {
  return std::ranges::any_of(method.id_fields, [&](const FieldDescriptor* field) {
    return IsNarrow(TensorIn(request, *field));
  });
}

absl::StatusOr<std::unique_ptr<Message>> WidenIds(const Method& method, const Message& request,
                                                  CallOptions& options) {
  std::unique_ptr<Message> widened(request.New());
  widened->CopyFrom(request);
  for (const FieldDescriptor* field : method.id_fields) {
    if (!IsNarrow(TensorIn(request, *field))) continue;
    v1::Tensor& tensor = MutableTensorIn(*widened, *field);
    if (const auto input = options.inputs.extract(std::string(field->name()))) {
      tensor.mutable_data()->append(reinterpret_cast<const char*>(input.mapped().data()),
                                    input.mapped().size());
    }
    if (tensor.ints().empty()) {
      const absl::StatusOr<std::vector<int64_t>> ids = ToInts(tensor);
      if (!ids.ok()) {
        return absl::InvalidArgumentError(
            absl::StrCat(field->name(), ": ", ids.status().message()));
      }
      tensor = I32Tensor(tensor.shape(), std::vector<int32_t>(ids->begin(), ids->end()));
    }
    tensor.set_dtype(v1::DTYPE_I32);
  }
  return widened;
}

}  // namespace moed::transport
