// Reads an op's options from the dictionary of a call's arguments. One that is missing or None
// keeps its default. Only types are checked here; values are for the op's Describe.
#pragma once

#include "moed/client/python/native/python.h"
#include "moed/kernels/kernels.h"

namespace moed::python {

void ReadOptions(nb::handle arguments, Route::Options& options);
void ReadOptions(nb::handle arguments, Plan::Options& options);
void ReadOptions(nb::handle arguments, Permute::Options& options);
void ReadOptions(nb::handle arguments, Unpermute::Options& options);
void ReadOptions(nb::handle arguments, Quantize::Options& options);
void ReadOptions(nb::handle arguments, Dispatch::Options& options);
void ReadOptions(nb::handle arguments, Experts::Options& options);
void ReadOptions(nb::handle arguments, Forward::Options& options);
void ReadOptions(nb::handle arguments, RouteGradient::Options& options);
void ReadOptions(nb::handle arguments, PermuteGradient::Options& options);
inline void ReadOptions(nb::handle /*arguments*/, SortChunks::Options& /*options*/) {}
inline void ReadOptions(nb::handle /*arguments*/, UnpermuteGradient::Options& /*options*/) {}

// The keywords from which the package's dataclass of the same options is made.
nb::dict AsDict(RouterOptions router);
nb::dict AsDict(ExpertOptions experts);

}  // namespace moed::python
