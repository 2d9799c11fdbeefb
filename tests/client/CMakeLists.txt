find_package(nlohmann_json REQUIRED)

file(GLOB tests CONFIGURE_DEPENDS *_test.cc)
add_executable(moed_client_tests ${tests} pools.cc support.cc)
target_compile_definitions(moed_client_tests PRIVATE MOED_WITH_CUDA=$<BOOL:${MOED_WITH_CUDA}>)
target_link_libraries(moed_client_tests PRIVATE
  moed_planner moed_safetensors moed_test_support
  nlohmann_json::nlohmann_json GTest::gmock GTest::gtest_main ${CMAKE_DL_LIBS})
target_compile_options(moed_client_tests PRIVATE -O0)  # half the compile time of -O1
add_dependencies(moed_client_tests moectl moed_round_trip moed_disaggregated)

add_test(NAME client COMMAND moed_client_tests --gtest_filter=-*/cpu:*/cuda)
add_test(NAME client/cpu COMMAND moed_client_tests --gtest_filter=*/cpu)
add_test(NAME client/cuda COMMAND moed_client_tests --gtest_filter=*/cuda)
set_tests_properties(client/cuda PROPERTIES SKIP_REGULAR_EXPRESSION "PASSED  . 0 tests..\\[  SKIPPED")
