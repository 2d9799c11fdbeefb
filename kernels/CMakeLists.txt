file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cc)
add_library(moed_kernels STATIC ${sources})
add_library(moed::kernels ALIAS moed_kernels)
# Highway includes such a file again for each instruction set.
file(GLOB_RECURSE cpu_kernels CONFIGURE_DEPENDS *_cpu.cc)
set_source_files_properties(${cpu_kernels} PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
# The ThreadSanitizer tests link a copy of their own in its place.
set_source_files_properties(core/thread_pool.cc PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
target_link_libraries(moed_kernels
  PUBLIC moed_headers absl::status absl::statusor absl::function_ref
  PRIVATE absl::strings hwy::hwy Threads::Threads)
target_compile_definitions(moed_kernels PUBLIC MOED_WITH_CUDA=$<BOOL:${MOED_WITH_CUDA}>)
# Both devices must round alike, so a multiply and an add fuse only where the code says so.
target_compile_options(moed_kernels PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-ffp-contract=off>)

if(MOED_WITH_CUDA)
  file(GLOB_RECURSE cuda_sources CONFIGURE_DEPENDS *.cu)
  target_sources(moed_kernels PRIVATE ${cuda_sources})
  set_source_files_properties(${cuda_sources} PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
  if("90a" IN_LIST MOED_CUDA_ARCHITECTURES)
    set_source_files_properties(experts/hopper/project_cuda.cu experts/nibbles/project_cuda.cu
      PROPERTIES COMPILE_DEFINITIONS MOED_WITH_SM90A)
  endif()
  target_link_libraries(moed_kernels PUBLIC CUDA::cudart_static)
endif()
