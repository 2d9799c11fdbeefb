# Sources include each other as "moed/kernels/...", the path that installed headers have.
set(include_root ${PROJECT_BINARY_DIR}/include)
file(MAKE_DIRECTORY ${include_root}/moed)
foreach(folder common kernels models server client python bench tests)
  file(CREATE_LINK ${PROJECT_SOURCE_DIR}/${folder} ${include_root}/moed/${folder} SYMBOLIC)
endforeach()

add_library(moed_headers INTERFACE)
target_include_directories(moed_headers INTERFACE $<BUILD_INTERFACE:${include_root}>)
target_compile_features(moed_headers INTERFACE cxx_std_20)
