# Two components: `server` has the programs, and `dev` the libraries, their headers, the protos and
# the files of find_package(moed).
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)
include(cmake/Licenses.cmake)

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/moed)
set(doc_dir ${CMAKE_INSTALL_DATAROOTDIR}/doc)
set(header_dir ${CMAKE_INSTALL_INCLUDEDIR}/moed)

# Installs each moed_NAME as moed::NAME. A part has a file of its own, so that a user of one part
# needs none of the other's dependencies.
function(moed_install_part part)
  foreach(name IN LISTS ARGN)
    set_target_properties(moed_${name} PROPERTIES EXPORT_NAME ${name})
    install(TARGETS moed_${name} EXPORT moed-${part}
      ARCHIVE COMPONENT dev
      LIBRARY COMPONENT dev
      INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
  endforeach()
  install(EXPORT moed-${part} NAMESPACE moed:: DESTINATION ${package_dir} COMPONENT dev)
endfunction()

# Installs these headers and all that they include, which leaves the internal ones out.
function(moed_install_headers)
  set(pending ${ARGN})
  while(pending)
    list(POP_FRONT pending header)
    if(header IN_LIST done OR header MATCHES "^v1/")
      continue()
    endif()
    list(APPEND done ${header})
    cmake_path(GET header PARENT_PATH folder)
    install(FILES ${header} DESTINATION ${header_dir}/${folder} COMPONENT dev)
    set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${header})
    file(STRINGS ${header} included REGEX "^#include \"moed/")
    list(TRANSFORM included REPLACE "^#include \"moed/([^\"]+).*" "\\1")
    list(APPEND pending ${included})
  endwhile()
endfunction()

moed_install_part(headers headers)
moed_install_part(kernels kernels)
set(MOED_PARTS kernels)
set(public_headers kernels/kernels.h)
set(compiled_in libabsl libhwy)

if(MOED_SERVICE)
  list(APPEND MOED_PARTS models client)
  moed_install_part(models models)
  moed_install_part(client client proto)
  file(GLOB client_headers RELATIVE ${PROJECT_SOURCE_DIR} CONFIGURE_DEPENDS client/cpp/*.h)
  list(APPEND public_headers ${client_headers} models/checkpoint.h)
  install(DIRECTORY proto/moed/v1 ${PROJECT_BINARY_DIR}/proto/generated/moed/v1
    DESTINATION ${header_dir} COMPONENT dev
    FILES_MATCHING PATTERN "*.h" PATTERN "*.proto")

  install(TARGETS moed moectl COMPONENT server)
  list(APPEND compiled_in libgrpc++ libprotobuf nlohmann-json3)
  moed_install_licenses(server ${doc_dir}/moed/licenses
    ${compiled_in} libcli11 libfmt libspdlog prometheus-cpp)
endif()
moed_install_licenses(dev ${doc_dir}/libmoed-dev/licenses ${compiled_in})
moed_install_headers(${public_headers})

configure_package_config_file(cmake/moed-config.cmake.in moed-config.cmake
  INSTALL_DESTINATION ${package_dir} NO_SET_AND_CHECK_MACRO NO_CHECK_REQUIRED_COMPONENTS_MACRO)
write_basic_package_version_file(moed-config-version.cmake COMPATIBILITY SameMinorVersion)
install(FILES ${PROJECT_BINARY_DIR}/moed-config.cmake ${PROJECT_BINARY_DIR}/moed-config-version.cmake
  cmake/moed-find-cuda.cmake
  DESTINATION ${package_dir} COMPONENT dev)
