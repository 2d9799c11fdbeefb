# `cpack` makes a Debian package of each component of Install.cmake.
set(CPACK_GENERATOR DEB)
set(CPACK_PACKAGE_CONTACT "The moed project")
set(CPACK_PACKAGE_DESCRIPTION_SUMMARY "routing and dispatch for Mixture-of-Experts layers")
set(CPACK_STRIP_FILES ON)
set(CPACK_DEB_COMPONENT_INSTALL ON)
set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_INSTALL_DEFAULT_DIRECTORY_PERMISSIONS
  OWNER_READ OWNER_WRITE OWNER_EXECUTE GROUP_READ GROUP_EXECUTE WORLD_READ WORLD_EXECUTE)

set(CPACK_COMPONENTS_ALL dev)
set(CPACK_DEBIAN_DEV_PACKAGE_NAME libmoed-dev)
set(CPACK_DEBIAN_DEV_PACKAGE_SECTION libdevel)
set(CPACK_DEBIAN_DEV_DESCRIPTION "Static libraries, headers and CMake files.")
set(CPACK_DEBIAN_DEV_PACKAGE_DEPENDS "libabsl-dev, libhwy-dev")

if(MOED_SERVICE)
  # gRPC's CMake package fails without the protoc plug-ins.
  string(APPEND CPACK_DEBIAN_DEV_PACKAGE_DEPENDS
    ", libgrpc++-dev, libprotobuf-dev, nlohmann-json3-dev, protobuf-compiler-grpc")

  list(APPEND CPACK_COMPONENTS_ALL server)
  set(CPACK_DEBIAN_SERVER_PACKAGE_NAME moed)
  set(CPACK_DEBIAN_SERVER_PACKAGE_SECTION science)
  set(CPACK_DEBIAN_SERVER_DESCRIPTION "The gRPC server moed and its command line, moectl.")
  set(CPACK_DEBIAN_SERVER_PACKAGE_SHLIBDEPS ON)
endif()

include(CPack)
