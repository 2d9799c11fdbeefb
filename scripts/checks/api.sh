#!/usr/bin/env bash
# Runs the examples of docs/api.md, whose comments are what they must print.
source "$(dirname "$0")/../common.sh"
source tests/deploy/support.sh

need grpcurl:grpcurl
install_packages jq

say "The examples of docs/api.md"
server=127.0.0.1:$(free_port)
build/moed --device=cpu --listen="$server" --model=tests/cases/layers/granite/model \
  --log-level=error &
eventually 20 build/moectl health --server="$server"
sed -n '/^```sh/,/^```$/p' docs/api.md | sed "/^\`\`\`/d; s/127.0.0.1:50051/$server/" >"$scratch/examples"
grep -oP '^# \K.*' "$scratch/examples" >"$scratch/expected"
bash -eo pipefail "$scratch/examples" | diff "$scratch/expected" -
