find_package(benchmark REQUIRED)

add_executable(moebench main.cc batch.cc layers.cc peaks_cpu.cc rig_cpu.cc seeded.cc workloads.cc)
# Highway includes this file again for each instruction set.
set_source_files_properties(peaks_cpu.cc PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
target_link_libraries(moebench PRIVATE moed::kernels benchmark::benchmark absl::strings hwy::hwy)
if(MOED_WITH_CUDA)
  target_sources(moebench PRIVATE rig_cuda.cu)
endif()
