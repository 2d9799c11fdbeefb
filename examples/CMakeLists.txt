add_executable(moed_run_layer run_layer.cc)
target_link_libraries(moed_run_layer PRIVATE moed::kernels moed::models)

add_executable(moed_call_server call_server.cc)
target_link_libraries(moed_call_server PRIVATE moed::client absl::flags absl::flags_parse)

add_executable(moed_round_trip round_trip.cc)
target_link_libraries(moed_round_trip PRIVATE moed::client absl::flags absl::flags_parse)

add_executable(moed_replay_choices replay_choices.cc)
target_link_libraries(moed_replay_choices PRIVATE
  moed::client absl::flags absl::flags_parse absl::str_format absl::synchronization)

add_executable(moed_disaggregated
  disaggregated/device_cpu.cc disaggregated/main.cc disaggregated/model.cc)
target_link_libraries(moed_disaggregated PRIVATE
  moed::client moed::kernels absl::flags absl::flags_parse absl::synchronization)
if(MOED_WITH_CUDA AND TARGET CUDA::cublas)
  target_sources(moed_disaggregated PRIVATE disaggregated/device_gpu.cu)
  target_compile_definitions(moed_disaggregated PRIVATE WITH_CUBLAS)
  target_link_libraries(moed_disaggregated PRIVATE CUDA::cublas)
endif()
