find_package(nlohmann_json REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS *.cc)
add_executable(moed_model_tests ${sources} ../support/folder.cc)
target_compile_definitions(moed_model_tests PRIVATE MOED_SOURCE_DIR="${PROJECT_SOURCE_DIR}")
target_link_libraries(moed_model_tests PRIVATE
  moed_models nlohmann_json::nlohmann_json GTest::gmock GTest::gtest_main)
target_compile_options(moed_model_tests PRIVATE -O0)  # half the compile time of -O1

add_test(NAME models COMMAND moed_model_tests)
