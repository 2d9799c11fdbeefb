add_executable(moed_soak batch.cc caller.cc main.cc)
target_link_libraries(moed_soak PRIVATE moed::client moed_test_support absl::flags absl::flags_parse)

add_test(NAME soak COMMAND moed_soak --device=cpu --calls=8000)
