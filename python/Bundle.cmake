# Runs at install time. Copies the shared abseil and Highway libraries that the module needs into
# the package, so that a wheel works on a machine without them. Each gets a name of its own: a
# process loads one library per name, and other packages bring other versions of these.
set(package $ENV{DESTDIR}${CMAKE_INSTALL_PREFIX}/moed)
file(GET_RUNTIME_DEPENDENCIES MODULES ${built_module} RESOLVED_DEPENDENCIES_VAR libraries
  PRE_INCLUDE_REGEXES "^lib(absl_|hwy)" PRE_EXCLUDE_REGEXES ".")
if(NOT libraries)
  return()
endif()

if(NOT patchelf)
  message(FATAL_ERROR "Bundling abseil and Highway needs patchelf: pip install patchelf")
endif()
set(renames)
foreach(library IN LISTS libraries)
  cmake_path(GET library FILENAME name)
  list(APPEND renames --replace-needed ${name} moed-${name})
endforeach()

# One kind of change a run, since patchelf can damage a file when given several.
function(patch file)
  execute_process(COMMAND ${patchelf} ${ARGN} ${file} COMMAND_ERROR_IS_FATAL ANY)
endfunction()

file(MAKE_DIRECTORY ${package}/lib)
foreach(library IN LISTS libraries)
  cmake_path(GET library FILENAME name)
  set(copy ${package}/lib/moed-${name})
  file(COPY_FILE ${library} ${copy})
  patch(${copy} --set-soname moed-${name})
  patch(${copy} --set-rpath "$ORIGIN")
  patch(${copy} ${renames})
endforeach()
patch(${package}/${module_name} ${renames})
