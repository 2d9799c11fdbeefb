#!/usr/bin/env bash
# The quick checks of deploy/. The slow ones are in tests/deploy/.
source "$(dirname "$0")/../common.sh"
source tests/deploy/support.sh

need helm:kubernetes-helm docker-compose:docker-compose prometheus:prometheus jq:jq

say "The chart"
chart=deploy/helm/moed
helm lint --quiet --strict $chart
helm lint --quiet --strict $chart --set device=cpu,autoscaling.enabled=true,metrics.podMonitor=true \
  --set metrics.enabled=true,tls.secretName=a,tls.clientCaSecretName=b,tokens.secretName=c
refused "needs tls.secretName" helm template $chart --set insecure=true,tls.clientCaSecretName=b
refused "needs metrics.enabled" helm template $chart --set metrics.podMonitor=true
protection() {
  helm template moed $chart "$@" | grep -oP '^kind: \KSecret|- \K--(insecure|tls-|token-)[a-z-]*' |
    paste -s -d ' '
}
expect "the default protection" "Secret Secret --tls-cert --tls-key --token-file" "$(protection)"
expect "the protection with insecure" --insecure "$(protection --set insecure=true)"
refused "need model.claimName" helm template $chart --set model.layers=0
expect "the model's flags" '"--model=/models/granite" "--layers=0-11"' \
  "$(helm template $chart --set model.claimName=a,model.path=granite,model.layers=0-11 |
    grep -oP '"--(model|layers)=.*' | paste -s -d ' ')"
refused "needs model.claimName" helm template $chart --set shards=2
refused "needs shards" helm template $chart --set model.claimName=a,model.placement=b
refused "the shards are 0 to 1" helm template $chart --set model.claimName=a,shards=2,shardOverrides.2.device=cpu
refused device helm template $chart --set model.claimName=a,shards=2,shardOverrides.1.device=gpu
refused replicaCount helm template $chart --set replicaCount=2
refused device helm template $chart --set device=gpu
expect "the chart's appVersion" "$(build/moed --version | grep -oP '[\d.]+$')" \
  "$(helm show chart $chart | grep -oP '^appVersion: \K.*')"

readonly cases=$PWD/tests/cases placement=$PWD/tests/cases/placements/granite-v1.json

# Starts a server for each line of a container's flags, and runs a layer on them all.
serve_pool() {
  local flags socket addresses=()
  while read -ra flags; do
    socket=unix:$scratch/$1-${#addresses[@]}
    addresses+=("$socket")
    build/moed "${flags[@]}" --device=cpu --listen="$socket" --log-level=error &
    eventually 20 build/moectl health --server="$socket"
  done
  expect "the first server's experts" '"experts":[1,4,9]' \
    "$(build/moectl info --server="${addresses[0]}" | tr -d ' \n' | grep -oP '"experts":.*?]' | sed 1q)"
  build/moectl forward --server="$(IFS=, && echo "${addresses[*]}")" --layer=1 \
    --in="$cases/layers/granite/in.safetensors" --out="$scratch/$1.safetensors"
}

say "The chart's shards"
helm template moed $chart --set insecure=true,shards=2,replicas=3 \
  --set model.claimName=a,model.path=granite/model,shardOverrides.1.device=cpu \
  --set shardOverrides.1.replicas=2 --set-file model.placement="$placement" >"$scratch/pool.yaml"
expect "the shards" "moed-s0 3 cuda:0 moed-s1 2 cpu" \
  "$(sed -n '/^kind: StatefulSet/,/^---/p' "$scratch/pool.yaml" |
    grep -oP '^  (name|replicas): \K.*|--device=\K.*' | paste -s -d ' ')"
grep -oP '^  placement.json: \K.*' "$scratch/pool.yaml" | base64 -d >"$scratch/placement.json"
serve_pool chart < <(grep -oP '^ +- "?\K--[^"]*' "$scratch/pool.yaml" | paste -s -d ' ' |
  sed "s# --listen#\n--listen#g; s#/models#$cases/layers#g; s#/etc/moed/placement#$scratch#g")

say "The image's driver"
expect "the CUDA that the image requires" "$(grep -oP '^ARG CUDA_IMAGE=.*cuda:\K\d+\.\d+' Dockerfile)" \
  "$(grep -oP '^ARG REQUIRE_CUDA="cuda>=\K[\d.]+' Dockerfile)"

say "The compose file"
docker-compose -f deploy/compose.yaml --profile '*' config >"$scratch/compose.yaml"
grep -oP '^ +source: \K/.*' "$scratch/compose.yaml" | xargs -d '\n' ls >/dev/null
MOED_MODELS=$cases/layers MOED_MODEL=/models/granite/model MOED_PLACEMENT=$placement \
  docker-compose -f deploy/compose.yaml -f deploy/compose.cuda.yaml --profile replicas \
  config --format json >"$scratch/compose.json"
expect "the GPUs" "0 1 2 3" "$(jq -r '[..|.device_ids? // empty | .[]] | sort | join(" ")' "$scratch/compose.json")"
# Each path in a container becomes the one that is mounted there.
serve_pool compose < <(jq -r '.services[] | reduce (.volumes[] | select(.source)) as $volume
  (.command | join(" "); sub("=" + $volume.target; "=" + $volume.source))' "$scratch/compose.json" |
  sed 's/--metrics-listen=[^ ]*//')
cmp "$scratch/chart.safetensors" "$scratch/compose.safetensors"

tests/deploy/dashboard.sh
