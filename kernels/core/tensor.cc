#include "moed/kernels/core/tensor.h"

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"

namespace moed {

std::string Shape::ToString() const { return absl::StrCat("[", absl::StrJoin(*this, ", "), "]"); }

}  // namespace moed
