// Hopper's copy engine, which brings a box of a mapped tensor into shared memory.
#pragma once

#include <cuda.h>

#include <array>

#include "moed/kernels/experts/barrier.cuh"

namespace moed::internal::hopper {

// Whether this pass of the compiler may use Hopper's own instructions.
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
constexpr bool kCompiling = true;
#else
constexpr bool kCompiling = false;
#endif

// Whether the current device has kernels with them.
inline bool Runs() {
#ifdef MOED_WITH_SM90A
  return DeviceAttribute(cudaDevAttrComputeCapabilityMajor) == 9;
#else
  return false;
#endif
}

// The driver is found at run time, so its functions cannot be linked.
inline decltype(&cuTensorMapEncodeTiled) FindMapEncoder() {
  void* function = nullptr;
#if CUDART_VERSION >= 12050
  cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault);
#else
  cudaGetDriverEntryPoint("cuTensorMapEncodeTiled", &function, cudaEnableDefault);
#endif
  return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
}

// The first axis is bytes, of which a box has 64 or 128. Its rows arrive as Swizzled places them,
// with zeros outside the tensor.
inline bool MapBytes(const void* start, const std::array<cuuint64_t, 5>& sizes,
                     const std::array<cuuint64_t, 4>& strides, const std::array<cuuint32_t, 5>& box,
                     CUtensorMap& map) {
  static const auto encode = FindMapEncoder();
  const std::array<cuuint32_t, 5> steps = {1, 1, 1, 1, 1};
  return encode != nullptr &&
         encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT8, 5, const_cast<void*>(start), sizes.data(),
                strides.data(), box.data(), steps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE,
                box[0] == 128 ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_64B,
                CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE) == CUDA_SUCCESS;
}

// True in one lane of a whole warp. The compiler then knows that a copy is started only once, and
// spares a loop over the lanes.
__device__ __forceinline__ bool ChooseLane() {
  uint32_t chosen = 0;
#if __CUDA_ARCH__ >= 900
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xFFFFFFFF; selp.u32 %0, 1, 0, p; }"
               : "=r"(chosen));
#endif
  return chosen != 0;
}

__device__ __forceinline__ void PrefetchMap(const CUtensorMap& map) {
#if __CUDA_ARCH__ >= 900
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map));
#endif
}

// Copies the box of a five-dimensional map that starts at `at`. Lines that are read only `once`
// leave L2 first. Others get no hint, since even evict_normal is slower than none.
__device__ __forceinline__ void StartBoxCopy(void* to, const CUtensorMap& map, const int (&at)[5],
                                             Barrier& done, bool once = false) {
  asm volatile(
      "{ .reg .pred once; .reg .b64 policy; setp.ne.u32 once, %8, 0;"
      "createpolicy.fractional.L2::evict_first.b64 policy, 1.0;"
      "@once cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".L2::cache_hint [%0], [%1, {%2, %3, %4, %5, %6}], [%7], policy;"
      "@!once cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3, %4, %5, %6}], [%7]; }" ::"r"(SharedAddress(to)),
      "l"(&map), "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]), "r"(at[4]),
      "r"(SharedAddress(&done)), "r"(+once)
      : "memory");
}

}  // namespace moed::internal::hopper
