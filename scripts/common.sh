# Shared by the scripts beside it. Sourcing it moves to the repository's root.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

readonly tools=$PWD/.tools
readonly build_packages=(
  g++ cmake ninja-build pkg-config
  libgrpc++-dev libprotobuf-dev protobuf-compiler protobuf-compiler-grpc
  libabsl-dev libcli11-dev libspdlog-dev libhwy-dev nlohmann-json3-dev prometheus-cpp-dev
  libgtest-dev libgmock-dev libbenchmark-dev
)

say() { printf '\n== %s\n' "$*"; }
die() { printf 'error: %s\n' "$*" >&2; exit 1; }

# The project's files that match the patterns, each ending in a zero byte.
sources() { git ls-files -z --cached --others --exclude-standard -- "$@"; }

install_packages() {
  command -v apt-get >/dev/null ||
    die "this script is for Debian 12 and Ubuntu 24.04; elsewhere, install these and use CMake: $*"
  local package missing=() sudo=()
  for package in "$@"; do
    [[ $(dpkg-query -W -f='${db:Status-Status}' "$package" 2>/dev/null) == installed* ]] ||
      missing+=("$package")
  done
  ((${#missing[@]})) || return 0
  say "Installing ${missing[*]}"
  if ((EUID != 0)); then
    command -v sudo >/dev/null || die "installing needs root or sudo"
    sudo=(sudo)
  fi
  "${sudo[@]}" apt-get update -qq
  "${sudo[@]}" env DEBIAN_FRONTEND=noninteractive \
    apt-get install -y -qq --no-install-recommends "${missing[@]}" >/dev/null
}

# Those of this machine's GPUs: each further one adds minutes to a build.
cuda_architectures() {
  nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null |
    grep -xE '(8|9|[0-9]{2})\.[0-9]' | tr -d . | sed 's/^90$/90a/' | sort -u | paste -sd';' || true
}

# Builds the named targets, or all, into build/.
build() {
  install_packages "${build_packages[@]}"
  say "Building"
  local found
  found=$(cuda_architectures)
  export MOED_CUDA_ARCHITECTURES=${MOED_CUDA_ARCHITECTURES:-${found:-90a}}
  local generator=(-G Ninja)
  [[ -f build/CMakeCache.txt ]] && generator=()
  cmake -S . -B build "${generator[@]}" --log-level=WARNING
  cmake --build build --parallel "$(nproc)" --target "${@:-all}"
}
