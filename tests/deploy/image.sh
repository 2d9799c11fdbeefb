#!/usr/bin/env bash
# Builds the Dockerfile with buildah, and runs the image's entry point and health check as its user.
# It pulls nothing: the base is a debootstrapped Debian 12, and this machine's CUDA Toolkit stands in
# for NVIDIA's image. Needs root.
#
#   tests/deploy/image.sh cpu|cuda [MORE ARGUMENTS FOR buildah build]
source "$(dirname "$0")/../../scripts/common.sh"
source tests/deploy/support.sh

[[ ${1:-} =~ ^(cpu|cuda)$ ]] || die "usage: tests/deploy/image.sh cpu|cuda [ARGUMENT]..."
variant=$1
shift
install_packages buildah debootstrap iproute2
export BUILDAH_ISOLATION=chroot BUILDAH_FORMAT=docker # only that format has health checks
buildah=(buildah --root "$scratch/images" --runroot "$scratch/run")

# A failed build leaves its layers mounted.
unmount_all() { findmnt -rno TARGET | grep -F "$scratch/" | sort -r | xargs -r umount || true; }
trap 'unmount_all; clean_up' EXIT

import_folder() {
  local container
  container=$("${buildah[@]}" from scratch)
  "${buildah[@]}" copy --quiet "$container" "$2" "$3"
  "${buildah[@]}" config --env PATH=/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin "$container"
  "${buildah[@]}" commit --quiet --rm "$container" "$1" >/dev/null
}
setting() { "${buildah[@]}" inspect --type=image --format="$1" moed; }

say "Making the base images"
if [[ ! -d $tools/debian-root ]]; then
  debootstrap --variant=minbase bookworm "$scratch/root" >/dev/null
  rm -r "$scratch"/root/var/cache/apt/archives/*.deb "$scratch"/root/var/lib/apt/lists/*
  mkdir -p "$tools"
  mv "$scratch/root" "$tools/debian-root"
fi
import_folder base "$tools/debian-root" /
[[ $variant == cpu ]] || import_folder toolkit "$(dirname "$(command -v nvcc)")/.." /usr/local/cuda

say "Building the image"
"${buildah[@]}" build --pull=never --network=host --tag=moed --build-arg=VARIANT="$variant" \
  --build-arg=BASE_IMAGE=base --build-arg=CUDA_IMAGE=toolkit "$@" .

say "Running it"
container=$("${buildah[@]}" from moed)
in_container=("${buildah[@]}" run --network=host "$container" --)
read -ra entry_point < <(setting '{{range .Docker.Config.Entrypoint}}{{.}} {{end}}' && echo)
read -ra health_check < <(setting '{{range slice .Docker.Config.Healthcheck.Test 1}}{{.}} {{end}}' && echo)
expect "the user" 10001 "$("${in_container[@]}" id -u)"
refused moectl "${in_container[@]}" "${health_check[@]}"
# The entry point listens on every address, so it gets a network of its own, with loopback alone.
refused --insecure unshare --net "${in_container[@]}" timeout 20 "${entry_point[@]}"
unshare --net bash -c 'ip link set lo up && exec "$@"' - "${in_container[@]}" bash -ec "
  ${entry_point[*]} --insecure &
  trap 'kill \$! 2>/dev/null || true' EXIT
  for _ in {1..100}; do ${health_check[*]} 2>/dev/null && break; sleep 0.1; done
  ${health_check[*]}
  moectl info --server=127.0.0.1:50051 | grep description
  kill -TERM \$!
  wait \$!"
"${buildah[@]}" images moed
