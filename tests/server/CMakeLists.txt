# The work is in the server and the reference, so these need only compile quickly.
add_compile_options(-O0)

file(GLOB tests CONFIGURE_DEPENDS *_test.cc)
list(APPEND tests
  buffer_calls.cc connection.cc fake_device.cc fixture.cc layer_cases.cc main.cc moed_program.cc
  op_case.cc)
add_executable(moed_server_tests ${tests})
target_link_libraries(moed_server_tests PRIVATE
  moed_server moed_reference moed_test_support GTest::gtest OpenSSL::SSL)

# For tsan.sh. Its instrumented copies of the threaded code take the place of the libraries' own.
find_package(spdlog REQUIRED)
get_target_property(threaded moed_server SOURCES)
list(FILTER threaded EXCLUDE REGEX "\\.(cu|pb\\.cc)$")
add_executable(moed_server_tsan_tests EXCLUDE_FROM_ALL
  ${threaded} ${PROJECT_SOURCE_DIR}/kernels/core/thread_pool.cc ${tests} tsan_hooks.cc)
set_target_properties(moed_server_tsan_tests PROPERTIES
  UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0 EXPORT_COMPILE_COMMANDS OFF)
# With the macro, protobuf's maps have another layout than in its library.
target_compile_options(moed_server_tsan_tests PRIVATE
  -fsanitize=thread -U__SANITIZE_THREAD__ -g1 -Wno-subobject-linkage)
target_link_options(moed_server_tsan_tests PRIVATE -fsanitize=thread
  LINKER:--wrap=grpc_server_request_registered_call,--wrap=grpc_completion_queue_next
  LINKER:--wrap=grpc_server_request_call,--wrap=grpc_slice_new_with_user_data)
target_link_libraries(moed_server_tsan_tests PRIVATE
  moed_server moed_reference moed_test_support GTest::gtest OpenSSL::SSL spdlog::spdlog)

add_test(NAME server.cpu COMMAND moed_server_tests --gtest_filter=-*/fake:*/cuda:FullBatch*)
add_test(NAME server.fake COMMAND moed_server_tests --gtest_filter=*/fake)
add_test(NAME server.cuda COMMAND moed_server_tests --gtest_filter=*/cuda-FullBatch*)
set_tests_properties(server.cuda PROPERTIES SKIP_REGULAR_EXPRESSION "PASSED  . 0 tests..\\[  SKIPPED")

# Apart, because they take about 10 GiB of host memory. The one in buffers is slow on a CPU.
add_test(NAME server.full_batch COMMAND moed_server_tests --gtest_filter=FullBatch.*:FullBatch*/cuda)
set_tests_properties(server.full_batch PROPERTIES LABELS large RUN_SERIAL ON)
