#include "moed/kernels/core/check.h"

#include <cmath>
#include <vector>

#include "absl/strings/str_join.h"

namespace moed::internal {
namespace {

std::string ListOf(DTypes dtypes) {
  std::vector<std::string> names;
  for (const DTypeInfo& info : kOpDTypes) {
    if ((dtypes & Only(info.dtype)) != 0) names.push_back(Name(info.dtype));
  }
  return absl::StrJoin(names, " or ");
}

std::string RangeOf(int64_t least, int64_t most) {
  return least == most ? absl::StrCat(least) : absl::StrCat(least, " to ", most);
}

absl::Status CheckAxis(std::string_view field, const Shape& shape, int index, const Axis& axis) {
  const int64_t size = shape[index];
  if (size >= axis.least && size <= axis.most) return absl::OkStatus();
  const std::string has = shape.rank() == 1 ? absl::StrCat("has ", size, " values")
                                            : absl::StrCat("has shape ", shape.ToString());
  if (axis.source != nullptr) {
    return Invalid(field, has, ", but ", axis.source, " has ", axis.least, " ", axis.name);
  }
  return Invalid(field, has, ", but the number of ", axis.name, " must be ",
                 RangeOf(axis.least, axis.most));
}

std::string ListOf(std::initializer_list<Axis> axes) {
  const auto name = [](std::string* out, const Axis& axis) { out->append(axis.name); };
  return absl::StrCat("[", absl::StrJoin(axes, ", ", name), "]");
}

}  // namespace

absl::Status CheckRequired(std::string_view field, const Tensor& tensor, DTypes dtypes,
                           std::initializer_list<Axis> axes) {
  if (!tensor) return Invalid(field, "is missing; expected a tensor ", ListOf(axes));
  if (tensor.dtype > kOpDTypes.back().dtype || (Only(tensor.dtype) & dtypes) == 0) {
    return Invalid(field, "is ", Name(tensor.dtype), "; expected ", ListOf(dtypes));
  }
  if (tensor.shape.rank() != static_cast<int>(axes.size())) {
    return Invalid(field, "has shape ", tensor.shape.ToString(), "; expected ", ListOf(axes));
  }
  int index = 0;
  for (const Axis& axis : axes) MOED_RETURN_IF_ERROR(CheckAxis(field, tensor.shape, index++, axis));
  return absl::OkStatus();
}

absl::Status CheckOptional(std::string_view field, const Tensor& tensor, DTypes dtypes,
                           std::initializer_list<Axis> axes) {
  return tensor ? CheckRequired(field, tensor, dtypes, axes) : absl::OkStatus();
}

absl::Status CheckPerSlot(std::string_view field, const Tensor& tensor, DTypes dtypes,
                          const char* source, const Shape& slots) {
  return CheckOptional(field, tensor, dtypes,
                       {SameAs(source, slots[0], "tokens"), SameAs(source, slots[1], "slots")});
}

absl::Status CheckSlotCount(std::string_view field, int64_t tokens, int64_t slots_per_token) {
  if (tokens * slots_per_token <= kMaxRows) return absl::OkStatus();
  return Invalid(field, tokens, " tokens of ", slots_per_token, " slots make more than ", kMaxRows);
}

absl::Status CheckRange(std::string_view field, int64_t value, int64_t least, int64_t most) {
  if (value >= least && value <= most) return absl::OkStatus();
  return Invalid(field, "is ", value, "; expected ", RangeOf(least, most));
}

absl::Status CheckFinite(std::string_view field, float value, float least) {
  if (!std::isfinite(value)) return Invalid(field, "is ", value, "; expected a finite number");
  if (value < least) return Invalid(field, "is ", value, "; expected at least ", least);
  return absl::OkStatus();
}

}  // namespace moed::internal
