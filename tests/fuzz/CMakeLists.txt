# Each target against the usual build, with a short seeded run. run.sh has the long, sanitized ones.
add_compile_options(-O0)
add_library(moed_fuzz_driver STATIC driver.cc)

add_executable(fuzz_config config_fuzzer.cc)
target_link_libraries(fuzz_config PRIVATE moed_fuzz_driver moed_models)
file(GLOB configs ../cases/routers/*/config.json)
add_test(NAME fuzz.config COMMAND fuzz_config 20000 ${configs})

add_executable(fuzz_safetensors safetensors_fuzzer.cc)
target_link_libraries(fuzz_safetensors PRIVATE moed_fuzz_driver moed_safetensors)
file(GLOB tensor_files ../cases/routers/*/want.safetensors)
add_test(NAME fuzz.safetensors COMMAND fuzz_safetensors 20000 ${tensor_files})

add_executable(fuzz_request request_fuzzer.cc request_maker.cc watched_device.cc)
target_link_libraries(fuzz_request PRIVATE moed_fuzz_driver moed_server)
target_compile_definitions(fuzz_request PRIVATE
  MOED_FUZZ_MODEL="${PROJECT_SOURCE_DIR}/tests/cases/layers/granite/model")
add_test(NAME fuzz.request COMMAND fuzz_request 10000)
