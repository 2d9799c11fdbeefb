// Text for failure messages. Options list the fields that differ from their defaults.
#pragma once

#include <string>

#include "moed/tests/kernels/harness/execute.h"

namespace moed::test {

std::string Describe(const Tensors& tensors);
std::string Describe(const Staging& staging);

std::string Describe(const Route::Options& options);
std::string Describe(const Plan::Options& options);
std::string Describe(const Permute::Options& options);
std::string Describe(const Unpermute::Options& options);
std::string Describe(const Quantize::Options& options);
std::string Describe(const Dispatch::Options& options);
std::string Describe(const Experts::Options& options);
std::string Describe(const Forward::Options& options);
std::string Describe(const RouteGradient::Options& options);
std::string Describe(const PermuteGradient::Options& options);
inline std::string Describe(const SortChunks::Options&) { return ""; }
inline std::string Describe(const UnpermuteGradient::Options&) { return ""; }

}  // namespace moed::test
