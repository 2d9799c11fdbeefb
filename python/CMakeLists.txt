# The extension module of the Python package. `pip install .` at the root builds it.
set(MOED_REUSE_BUILD "" CACHE PATH
  "A finished build of this checkout, whose kernels are linked instead of being compiled again")

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS native/*.cc)
nanobind_add_module(moed_python NB_STATIC NOMINSIZE NB_SUPPRESS_WARNINGS ${sources})
set_target_properties(moed_python PROPERTIES OUTPUT_NAME _native INSTALL_RPATH_USE_LINK_PATH ON)
target_compile_definitions(moed_python PRIVATE MOED_VERSION="${PROJECT_VERSION}")
# PyTorch brings a CUDA runtime of its own, which must not meet ours.
target_link_options(moed_python PRIVATE LINKER:--exclude-libs,ALL)
# A RUNPATH would hide the interpreter's own RPATH. Under conda, the system's older libstdc++ would
# then be loaded, and PyTorch would fail to import after moed.
target_link_options(moed_python PRIVATE LINKER:--disable-new-dtags)

if(MOED_REUSE_BUILD)
  load_cache(${MOED_REUSE_BUILD} READ_WITH_PREFIX reused_ absl_DIR hwy_DIR)
  if(NOT "${absl_DIR};${hwy_DIR}" STREQUAL "${reused_absl_DIR};${reused_hwy_DIR}")
    message(FATAL_ERROR "To reuse ${MOED_REUSE_BUILD}, set absl_DIR=${reused_absl_DIR} and "
      "hwy_DIR=${reused_hwy_DIR}, which it was built with")
  endif()
endif()
foreach(library moed_models moed_kernels)
  if(MOED_REUSE_BUILD)
    get_target_property(folder ${library} BINARY_DIR)
    cmake_path(RELATIVE_PATH folder BASE_DIRECTORY ${PROJECT_BINARY_DIR})
    add_library(${library}_reused STATIC IMPORTED)
    set_target_properties(${library}_reused PROPERTIES
      IMPORTED_LOCATION ${MOED_REUSE_BUILD}/${folder}/lib${library}.a)
    foreach(property INTERFACE_LINK_LIBRARIES INTERFACE_COMPILE_DEFINITIONS)
      get_target_property(value ${library} ${property})
      # A folder's own imported targets are invisible here, and no archive needs their headers.
      list(FILTER value EXCLUDE REGEX "NOTFOUND|nlohmann_json")
      set_property(TARGET ${library}_reused PROPERTY ${property} ${value})
    endforeach()
    set(library ${library}_reused)
  endif()
  target_link_libraries(moed_python PRIVATE ${library})
endforeach()

include(${PROJECT_SOURCE_DIR}/cmake/Descriptors.cmake)
set(descriptors ${CMAKE_CURRENT_BINARY_DIR}/moed_v1.binpb)
moed_add_descriptors(${descriptors})
add_dependencies(moed_python moed_descriptors)

install(TARGETS moed_python LIBRARY DESTINATION moed COMPONENT python)
install(FILES ${descriptors} DESTINATION moed/client COMPONENT python)

# These cover what is compiled in, and the shared libraries that `auditwheel repair` adds.
include(${PROJECT_SOURCE_DIR}/cmake/Licenses.cmake)
set(licenses ${SKBUILD_METADATA_DIR}/licenses)
moed_install_licenses(python ${licenses} libabsl libhwy nlohmann-json3)
moed_install_license(python ${licenses} Apache-2.0 ${MOED_LICENSE_ROOT}/../common-licenses/Apache-2.0)
moed_install_license(python ${licenses} nanobind ${NB_DIR}/../nanobind-*.dist-info/licenses/LICENSE)
# nanobind's hash map has its licence only at the top of its source files.
moed_install_license(python ${licenses} robin-map ${NB_DIR}/ext/robin_map/include/tsl/robin_map.h)
