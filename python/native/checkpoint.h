// Binds models/checkpoint.h, for load_layer and load_remote.
#pragma once

#include "moed/python/native/python.h"

namespace moed::python {

void DefineCheckpoint(nb::module_& module);

}  // namespace moed::python
