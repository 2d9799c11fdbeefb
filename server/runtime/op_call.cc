#include "moed/server/runtime/op_call.h"

#include <algorithm>

#include "moed/kernels/core/limits.h"
#include "moed/server/runtime/size_class.h"

namespace moed::server {

const Field* FindField(const Fields& fields, std::string_view name) {
  const auto found = std::ranges::find(fields, name, &Field::name);
  return found == fields.end() ? nullptr : &*found;
}

const Field* FindField(const Fields& fields, Role role) {
  const auto found =
      std::ranges::find_if(fields, [role](const Field& field) { return Has(field.role, role); });
  return found == fields.end() ? nullptr : &*found;
}

bool OpCall::AddRowCount() {
  const Field* field = FindField(outputs_, Role::kRowCount);
  return field != nullptr && AddOutput(field->name);
}

void OpCall::BoundChoices(const Tensor& mask, LayoutOptions& layout) const {
  const Field& field = *std::ranges::find(inputs_, &mask, &Field::tensor);
  if (!mask || field.buffer.data != nullptr || layout.rows.has_value()) return;
  int64_t set = mask.bytes();
  for (const std::string_view piece : field.source) set -= std::ranges::count(piece, 0);
  // Rounded, so that batches with about as many choices share a graph.
  layout.max_choices =
      static_cast<int>(std::min({static_cast<int64_t>(SizeClass(set)), mask.bytes(), kMaxRows}));
}

}  // namespace moed::server
