#include "moed/server/runtime/lanes/op_call.h"

#include <algorithm>

namespace moed::server {

Field* OpCall::AddOutput(std::string_view name) {
  return AddOutputAt(std::ranges::find(outputs_, name, &Field::name));
}

Field* OpCall::AddOutput(Role role) {
  return AddOutputAt(
      std::ranges::find_if(outputs_, [role](const Field& field) { return Has(field.role, role); }));
}

Field* OpCall::AddOutputAt(Fields::iterator output) {
  if (output == outputs_.end()) return nullptr;
  const Tensor described = Described(output - outputs_.begin());
  if (!described) return nullptr;
  *output->tensor = described;
  return output;
}

}  // namespace moed::server
