#include <cuda_runtime.h>

#include <cstdint>

#include "moed/tests/kernels/hasty_reader.h"

namespace moed::test {
namespace {

__global__ void HastyKernel(const uint32_t* from, uint32_t* to) { *to = *from; }

}  // namespace

bool LaunchHastyReader(CUstream_st* stream, const void* from, void* to) {
  int major = 0;
  cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, 0);
  cudaLaunchAttribute overlap{};
  overlap.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  overlap.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config{
      .gridDim = 1, .blockDim = 1, .stream = stream, .attrs = &overlap, .numAttrs = 1};
  return major >= 9 && cudaLaunchKernelEx(&config, HastyKernel, static_cast<const uint32_t*>(from),
                                          static_cast<uint32_t*>(to)) == cudaSuccess;
}

}  // namespace moed::test
