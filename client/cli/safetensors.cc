#include "moed/client/cli/safetensors.h"

#include <algorithm>
#include <limits>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "moed/client/cli/replace_file.h"
#include "moed/client/cpp/tensors.h"
#include "nlohmann/json.hpp"

namespace moed::cli {
namespace {

using nlohmann::json;

constexpr size_t kSizeBytes = sizeof(uint64_t);
// A file's name for pairs of E2M1. Its last size counts the values.
constexpr const char* kFileE2m1 = "F4";

template <typename... Parts>
absl::Status Malformed(const Parts&... parts) {
  return absl::InvalidArgumentError(absl::StrCat(parts...));
}

template <typename Sizes>
absl::Status CheckBytes(const std::string& name, v1::Dtype dtype, const Sizes& shape,
                        uint64_t bytes) {
  uint64_t needed = ElementSize(dtype);
  for (const uint64_t size : shape) {
    if (__builtin_mul_overflow(needed, size, &needed))
      needed = std::numeric_limits<uint64_t>::max();
  }
  if (needed == bytes) return absl::OkStatus();
  return Malformed("tensor ", name, " has ", bytes, " bytes, which is not the size of ",
                   DtypeName(dtype), " [", absl::StrJoin(shape, ", "), "]");
}

}  // namespace

absl::StatusOr<v1::Tensor> ToTensor(const StoredTensor& stored, std::string_view data) {
  const bool pairs = stored.dtype == kFileE2m1;
  const v1::Dtype dtype = pairs ? v1::DTYPE_F4_E2M1_X2 : DtypeNamed(stored.dtype);
  if (dtype == v1::DTYPE_UNSPECIFIED) {
    return Malformed("has dtype ", stored.dtype, ", which moed does not take");
  }
  std::vector<int> shape;
  for (const uint64_t size : stored.shape) {
    if (size > std::numeric_limits<int>::max()) {
      return Malformed("has a size of ", size, ", expected less than 2^31");
    }
    shape.push_back(static_cast<int>(size));
  }
  if (pairs) {
    if (shape.empty() || shape.back() % 2 != 0) {
      return Malformed("is F4 [", absl::StrJoin(shape, ", "), "], expected an even last size");
    }
    shape.back() /= 2;
  }
  return RawTensor(dtype, shape, std::string(data));
}

absl::StatusOr<v1::Tensor> ToIds(StoredTensor stored, std::string_view data) {
  if (stored.dtype != "U16") return ToTensor(stored, data);
  stored.dtype = "I32";
  std::string widened;
  for (size_t at = 0; at < data.size(); at += 2) widened.append(data, at, 2).append(2, '\0');
  return ToTensor(stored, widened);
}

absl::Status WriteSafetensors(const std::string& path,
                              const std::map<std::string, const v1::Tensor*>& tensors) {
  // Widest elements first, so that each tensor is aligned for a reader that maps the file.
  std::vector<std::pair<std::string, const v1::Tensor*>> ordered(tensors.begin(), tensors.end());
  std::ranges::stable_sort(ordered, {},
                           [](const auto& named) { return -ElementSize(named.second->dtype()); });
  json header = json::object();
  std::vector<std::string_view> data;
  uint64_t offset = 0;
  for (const auto& [name, tensor] : ordered) {
    const uint64_t size = tensor->data().size();
    absl::Status status = CheckBytes(name, tensor->dtype(), tensor->shape(), size);
    if (!status.ok()) return Malformed(path, ": ", status.message());
    std::vector<int64_t> shape(tensor->shape().begin(), tensor->shape().end());
    const bool pairs = tensor->dtype() == v1::DTYPE_F4_E2M1_X2 && !shape.empty();
    if (pairs) shape.back() *= 2;
    header[name] = {{"dtype", pairs ? kFileE2m1 : DtypeName(tensor->dtype())},
                    {"shape", shape},
                    {"data_offsets", {offset, offset + size}}};
    data.emplace_back(tensor->data());
    offset += size;
  }
  std::string text = header.dump();
  text.resize((text.size() + 7) / 8 * 8, ' ');
  const uint64_t text_size = text.size();
  data.insert(data.begin(), {{reinterpret_cast<const char*>(&text_size), kSizeBytes}, text});
  return ReplaceFile(path, data);
}

}  // namespace moed::cli
