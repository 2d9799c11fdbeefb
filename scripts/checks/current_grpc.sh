#!/usr/bin/env bash
# Builds the server and the client against conda-forge's current gRPC, protobuf and abseil, and runs
# their tests. The main build uses the distribution's, which are years older.
source "$(dirname "$0")/../common.sh"
source scripts/tools.sh

# Every library that the programs link comes from one place, so that their versions fit together.
prefix=$tools/current-grpc
if [[ ! -x $prefix/bin/grpc_cpp_plugin ]] && ! conda_prefix=$prefix install_from_conda_forge \
  libgrpc=1.83 cli11 gmock libhwy nlohmann_json prometheus-cpp spdlog zlib; then
  [[ -z ${CI:-} ]] || die "CI needs conda-forge's gRPC, through micromamba, mamba or conda"
  echo "Skipped: no conda client to install the current gRPC with." >&2
  exit 0
fi

say "gRPC $(ls "$prefix/conda-meta" | grep -oP '^libgrpc-\K[\d.]+')"
# The kernels do not depend on gRPC, so a copy for one instruction set is enough.
folder=build/current-grpc
cmake -S . -B $folder -G Ninja --log-level=ERROR -DCMAKE_PREFIX_PATH="$prefix" \
  -DCMAKE_BUILD_TYPE=None -DCMAKE_CXX_FLAGS="-O1 -DNDEBUG -DHWY_COMPILE_ONLY_STATIC" \
  -DCMAKE_EXE_LINKER_FLAGS="-L$prefix/lib -Wl,-rpath,$prefix/lib" -DMOED_CUDA=OFF -DMOED_BENCH=OFF
cmake --build $folder --parallel "$(nproc)" --target moed_server_tests moed_client_tests
ctest --test-dir $folder --output-on-failure --no-tests=error --timeout 600 --parallel "$(nproc)" \
  --tests-regex '^(server\.(cpu|fake)|client|client/cpu)$'
