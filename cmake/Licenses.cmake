# Installs the licence texts of the libraries whose code ends up in a component: headers that are
# compiled in, and CUDA's runtime, which is linked statically.
set(MOED_LICENSE_ROOT /usr/share/doc CACHE PATH "Holds PACKAGE/copyright for each library")

# Installs the first file that matches one of the patterns.
function(moed_install_license component folder name)
  foreach(pattern IN LISTS ARGN)
    file(GLOB found ${pattern})
    if(found)
      list(GET found 0 text)
      file(REAL_PATH ${text} text)
      install(FILES ${text} DESTINATION ${folder} RENAME ${name}.txt COMPONENT ${component})
      return()
    endif()
  endforeach()
  message(WARNING "No licence text for ${name}, so do not pass the packages on. Tried: ${ARGN}")
endfunction()

function(moed_install_licenses component folder)
  foreach(package IN LISTS ARGN)
    moed_install_license(${component} ${folder} ${package}
      ${MOED_LICENSE_ROOT}/${package}-dev/copyright)
  endforeach()
  if(MOED_WITH_CUDA)
    # As NVIDIA's installer, its Debian packages, its wheels and Debian's own packages place it.
    cmake_path(GET CUDAToolkit_BIN_DIR PARENT_PATH cuda)
    moed_install_license(${component} ${folder} cuda
      ${cuda}/EULA.txt
      ${MOED_LICENSE_ROOT}/cuda-cudart-${CUDAToolkit_VERSION_MAJOR}-*/copyright
      ${cuda}/dist-info/nvidia_cuda_runtime-*/licenses/License.txt
      ${cuda}/../../nvidia_cuda_runtime-*/licenses/License.txt
      ${MOED_LICENSE_ROOT}/nvidia-cuda-dev/copyright)
  endif()
endfunction()
