#!/usr/bin/env bash
# The quick checks of deploy/. The slow ones are in tests/deploy/.
source "$(dirname "$0")/../common.sh"
source tests/deploy/support.sh

need helm:kubernetes-helm docker-compose:docker-compose prometheus:prometheus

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
refused replicaCount helm template $chart --set replicaCount=2
refused device helm template $chart --set device=gpu
expect "the chart's appVersion" "$(build/moed --version | grep -oP '[\d.]+$')" \
  "$(helm show chart $chart | grep -oP '^appVersion: \K.*')"

say "The image's driver"
expect "the CUDA that the image requires" "$(grep -oP '^ARG CUDA_IMAGE=.*cuda:\K\d+\.\d+' Dockerfile)" \
  "$(grep -oP '^ARG REQUIRE_CUDA="cuda>=\K[\d.]+' Dockerfile)"

say "The compose file"
docker-compose -f deploy/compose.yaml --profile '*' config >"$scratch/compose.yaml"
grep -oP '^ +source: \K/.*' "$scratch/compose.yaml" | xargs -d '\n' ls >/dev/null

tests/deploy/dashboard.sh
