add_executable(moed_soak batch.cc caller.cc main.cc)
target_link_libraries(moed_soak PRIVATE moed::client moed_test_support absl::flags absl::flags_parse)

add_test(NAME soak COMMAND moed_soak --device=cpu --calls=8000)

add_executable(moed_pool_soak pool_main.cc)
target_link_libraries(moed_pool_soak PRIVATE
  moed::client moed_test_support absl::flags absl::flags_parse absl::synchronization)

add_test(NAME pool_soak COMMAND moed_pool_soak --device=cpu --turns=3 --calls=4)
