#!/usr/bin/env bash
# Lets a real Prometheus scrape build/moed under load, and needs a number from every query of the
# Grafana dashboard.
source "$(dirname "$0")/../../scripts/common.sh"
source tests/deploy/support.sh

need prometheus:prometheus
install_packages curl jq

say "The dashboard"
server=unix:$scratch/moed.sock
metrics=127.0.0.1:$(free_port)
prometheus=127.0.0.1:$(free_port)
build/moed --device=cpu --listen="$server" --metrics-listen="$metrics" --log-level=error \
  --model=tests/cases/layers/mixtral/model &
sed "s/moed:9464/$metrics/; s/dns_sd_configs/static_configs/; s/{names: .*/targets: [\"$metrics\"]/
  s/15s/500ms/" deploy/prometheus.yaml >"$scratch/prometheus.yaml"
prometheus --config.file="$scratch/prometheus.yaml" --storage.tsdb.path="$scratch/data" \
  --web.listen-address="$prometheus" 2>"$scratch/prometheus.log" &
eventually 20 build/moectl health --server="$server"

get() { curl --silent --show-error --fail-with-body --noproxy '*' "$@"; }

# Rates need calls between scrapes: good ones and a bad one.
answers() {
  local route=(build/moectl route --server="$server" --model=tests/cases/routers/mixtral
    --in=tests/cases/routers/mixtral/in.safetensors --out="$scratch/out")
  build/moectl forward --server="$server" --layer=1 --in=tests/cases/layers/mixtral/in.safetensors \
    --out="$scratch/out" &&
    "${route[@]}" --options='{"load_counter": "layer0"}' &&
    ! "${route[@]}" --options='{"router": {"top_k": 0}}' &&
    get "$prometheus/api/v1/query" --data-urlencode query="$1" |
    jq --exit-status 'any(.data.result[]; .value[1] | test("^[0-9]"))'
}

jq --raw-output '.panels[].targets[].expr, (.templating.list[].query | capture("\\((?<m>\\w+), (?<l>\\w+)")
  | "\(.m){\(.l)!=\"\"}")' deploy/grafana/moed.json |
  sed 's/\$__rate_interval/1m/g; s/\$instance\|\$counter/.*/g' >"$scratch/queries"
while read -r query; do eventually 60 answers "$query"; done <"$scratch/queries"
echo "$(wc -l <"$scratch/queries") queries answered"
