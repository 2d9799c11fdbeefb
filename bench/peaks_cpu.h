// One thread's best at reading memory and at arithmetic, with the widest vectors that it has.
#pragma once

#include <cstddef>

namespace moed::bench {

// `bytes` is a multiple of 64 KiB.
void ReadOnCpu(const std::byte* from, size_t bytes);

// Runs F32 multiply-adds on registers, and returns the number of operations.
double MultiplyOnCpu();

}  // namespace moed::bench
