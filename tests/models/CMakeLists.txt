find_package(nlohmann_json REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS *.cc)
add_executable(moed_model_tests ${sources} ../support/folder.cc)
target_compile_definitions(moed_model_tests PRIVATE MOED_SOURCE_DIR="${PROJECT_SOURCE_DIR}")
target_link_libraries(moed_model_tests PRIVATE
  moed_models moed_kernel_harness nlohmann_json::nlohmann_json GTest::gmock GTest::gtest_main)
target_compile_options(moed_model_tests PRIVATE -O0)  # half the compile time of -O1

add_test(NAME models COMMAND moed_model_tests --gtest_filter=-*/cuda)
add_test(NAME models_cuda COMMAND moed_model_tests --gtest_filter=*/cuda --gtest_brief=1)
set_tests_properties(models_cuda PROPERTIES SKIP_REGULAR_EXPRESSION "PASSED  . 0 tests")
