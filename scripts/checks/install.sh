#!/usr/bin/env bash
# Installs the build, moves it, and uses it from a project outside the tree. Then checks that the
# Debian packages hold the same files and name what the programs link.
source "$(dirname "$0")/../common.sh"
source tests/deploy/support.sh

install_packages dpkg-dev file

say "cmake --install and find_package(moed)"
prefix=$scratch/prefix
for component in server dev; do
  cmake --install build --prefix "$scratch/first" --component $component >/dev/null
done
mv "$scratch/first" "$prefix"
if grep -rIF "$PWD" "$prefix"; then die "an installed file names the source tree"; fi

cp -r tests/install "$scratch/project"
configure() {
  cmake -S "$scratch/project" -B "$scratch/user" -G Ninja -DCMAKE_PREFIX_PATH="$prefix" \
    --no-warn-unused-cli "$@"
}
refused "no component server" configure -DCOMPONENTS=server
# Each part must do without the other's dependencies.
configure -DCOMPONENTS=kernels -DCMAKE_DISABLE_FIND_PACKAGE_gRPC=ON >/dev/null
configure -DCOMPONENTS=client -U 'CMAKE_DISABLE_*' \
  -DCMAKE_DISABLE_FIND_PACKAGE_{CUDAToolkit,hwy}=ON >/dev/null
configure -DCOMPONENTS= -U 'CMAKE_DISABLE_*' >/dev/null
cmake --build "$scratch/user"

server=unix:$scratch/moed.sock
"$prefix/bin/moed" --device=cpu --listen="$server" --log-level=error &
eventually 20 "$prefix/bin/moectl" info --server="$server"
expect "the kernels' choice" "1 3" "$("$scratch/user/use_kernels")"
expect "the server's choice" "1 3" "$("$scratch/user/use_client" "$server")"

say "Debian packages"
cpack --config build/CPackConfig.cmake -B "$scratch/debs" >/dev/null
for deb in "$scratch"/debs/{moed,libmoed-dev}_*.deb; do dpkg-deb -x "$deb" "$scratch/root"; done
diff <(cd "$prefix" && find . -type f | sort) <(cd "$scratch/root/usr" && find . -type f | sort)
for package in moed libmoed-dev; do
  licenses=$scratch/root/usr/share/doc/$package/licenses
  grep -q 'Niels Lohmann' "$licenses/nlohmann-json3.txt" || die "$package lacks a licence"
  if grep -q '\.cu"' build/compile_commands.json; then
    grep -q NVIDIA "$licenses/cuda.txt" || die "$package lacks the licence of CUDA's runtime"
  fi
done
depends=$(dpkg-deb -f "$scratch"/debs/moed_*.deb Depends)
for library in libgrpc++ libprotobuf libabsl libhwy libspdlog; do
  [[ $depends == *"$library"* ]] || die "the package does not depend on $library: $depends"
done
dpkg-checkbuilddeps -I -d "$depends, $(dpkg-deb -f "$scratch"/debs/libmoed-dev_*.deb Depends)" \
  <(echo "Source: moed")
