add_library(moed_test_support STATIC folder.cc process.cc)
target_link_libraries(moed_test_support PUBLIC moed_models absl::function_ref)
target_compile_definitions(moed_test_support PRIVATE MOED_SOURCE_DIR="${PROJECT_SOURCE_DIR}")
add_dependencies(moed_test_support moed)
