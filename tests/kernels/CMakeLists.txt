file(GLOB harness CONFIGURE_DEPENDS harness/*.cc)
add_library(moed_kernel_harness STATIC ${harness})
target_link_libraries(moed_kernel_harness
  PUBLIC moed_reference GTest::gtest absl::strings absl::str_format)
if(MOED_WITH_CUDA)
  # For harness/launches.cc.
  target_link_options(moed_kernel_harness INTERFACE
    LINKER:--wrap=__cudaRegisterFunction,--wrap=cudaFuncSetAttribute,--wrap=cudaLaunchKernelExC)
endif()

file(GLOB tests CONFIGURE_DEPENDS *_test.cc)
add_executable(moed_kernel_tests ${tests} ../support/folder.cc)
target_link_libraries(moed_kernel_tests PRIVATE moed_kernel_harness GTest::gmock_main hwy::hwy)
if(MOED_WITH_CUDA)
  target_sources(moed_kernel_tests PRIVATE hasty_reader.cu)
endif()
# The loops that take time are in the reference and the harness; the tests only take time to compile.
target_compile_options(moed_kernel_tests PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-O0>)

add_test(NAME kernels_cpu COMMAND moed_kernel_tests --gtest_filter=-*/cuda)
add_test(NAME kernels_cuda COMMAND moed_kernel_tests --gtest_filter=*/cuda --gtest_brief=1)
set_tests_properties(kernels_cuda PROPERTIES SKIP_REGULAR_EXPRESSION "PASSED  . 0 tests")
