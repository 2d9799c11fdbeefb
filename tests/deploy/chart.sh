#!/usr/bin/env bash
# Installs, upgrades and removes the chart on a real kube-apiserver and etcd on loopback. There is no
# node, so no pod runs: instead build/moed is started with the pod's arguments, Secrets and probe.
source "$(dirname "$0")/../../scripts/common.sh"
source tests/deploy/support.sh

need helm:kubernetes-helm kubectl:kubernetes-client kube-apiserver:kubernetes-server etcd:etcd
install_packages openssl
readonly root=$PWD chart=$PWD/deploy/helm/moed
cd "$scratch"

start_cluster() {
  local etcd port
  etcd=http://127.0.0.1:$(free_port)
  port=$(free_port)
  etcd --data-dir=etcd --listen-client-urls="$etcd" --advertise-client-urls="$etcd" \
    --listen-peer-urls="http://127.0.0.1:$(free_port)" 2>etcd.log &
  echo "admin-token,admin,admin,system:masters" >users.csv
  openssl genrsa -out accounts.key 2048 2>/dev/null
  kube-apiserver --etcd-servers="$etcd" --cert-dir=certs --bind-address=127.0.0.1 \
    --advertise-address=127.0.0.1 --endpoint-reconciler-type=none --secure-port="$port" \
    --token-auth-file=users.csv --authorization-mode=RBAC --service-cluster-ip-range=10.0.0.0/24 \
    --service-account-issuer=test --service-account-{key,signing-key}-file=accounts.key \
    --disable-admission-plugins=ServiceAccount 2>apiserver.log &
  export KUBECONFIG=$scratch/kubeconfig KUBECACHEDIR=$scratch/cache
  {
    kubectl config set-cluster test --server="https://127.0.0.1:$port" \
      --certificate-authority=certs/apiserver.crt
    kubectl config set-credentials admin --token=admin-token
    kubectl config set-context test --cluster=test --user=admin --namespace=moe
    kubectl config use-context test
  } >/dev/null
  eventually 120 kubectl get --raw=/readyz
  kubectl create namespace moe
  kubectl label namespace moe pod-security.kubernetes.io/enforce=restricted
}

field() { kubectl get "$1" moed -o jsonpath="{$2}"; }
container() { field statefulset ".spec.template.spec.containers[0].$1"; }

# The server must know every field, and admit the pod under the restricted security standard.
deploy() {
  helm template moed "$chart" -n default "$@" |
    kubectl create -n default --dry-run=server --validate=strict -f -
  helm upgrade --install moed "$chart" --reset-values "$@" >/dev/null
  printf '{"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "moed-0"}, "spec": %s}' \
    "$(kubectl get statefulset -o jsonpath='{.items[0].spec.template.spec}')" | kubectl create --dry-run=server -f -
}

# Does the kubelet's part, with $scratch/pod as the container's root.
run_pod() {
  local volume secret key folder arguments probe
  mkdir -p pod/run/moed
  while read -r volume secret; do
    folder=pod$(container "volumeMounts[?(@.name=='$volume')].mountPath")
    mkdir -p "$folder"
    for key in $(kubectl get secret "$secret" -o go-template='{{range $k, $_ := .data}}{{$k}} {{end}}'); do
      kubectl get secret "$secret" -o go-template="{{index .data \"$key\" | base64decode}}" \
        >"$folder/$key"
    done
  done < <(kubectl get statefulset moed -o jsonpath='{range .spec.template.spec.volumes[?(@.secret)]}{.name} {.secret.secretName}{"\n"}{end}')
  local localize="s#/(etc|run)/moed#$scratch/pod&#g; s#0\.0\.0\.0#127.0.0.1#g"
  read -ra arguments < <(container 'args[*]' | sed -E "$localize" && echo)
  read -ra probe < <(container 'readinessProbe.exec.command[*]' | sed -E "$localize" && echo)
  refused moectl "$root/build/${probe[0]}" "${probe[@]:1}"
  "$root/build/moed" "${arguments[@]}" 2>moed.log &
  eventually 20 "$root/build/${probe[0]}" "${probe[@]:1}"
}

say "Starting a cluster"
start_cluster

say "Eight GPUs, each with a client beside it"
deploy --set replicas=8 --set-json 'sidecars=[{"name": "worker", "image": "worker", "securityContext":
  {"allowPrivilegeEscalation": false, "capabilities": {"drop": ["ALL"]}}}]'
expect "what the sidecar mounts" "/run/moed /dev/shm /etc/moed/tokens" \
  "$(field statefulset '.spec.template.spec.containers[1].volumeMounts[*].mountPath')"
expect replicas 8 "$(field statefulset .spec.replicas)"
expect GPUs 1 "$(container 'resources.limits.nvidia\.com/gpu')"
expect clusterIP None "$(field service .spec.clusterIP)"
expect maxUnavailable 1 "$(field poddisruptionbudget .spec.maxUnavailable)"
labels=$(field statefulset .spec.template.metadata.labels)
expect "the service's selector" "$labels" "$(field service .spec.selector)"
expect "the budget's selector" "$labels" "$(field poddisruptionbudget .spec.selector.matchLabels)"
refused NotFound kubectl get horizontalpodautoscaler moed

say "The certificate and the token that the chart makes"
from_secret() { kubectl get secret moed-client -o go-template="{{index .data \"$1\" | base64decode}}"; }
from_secret ca.crt >made-ca.crt
from_secret tokens >made-tokens
port=$(free_port)
deploy --set device=cpu,port="$port" # an upgrade, which must keep both
run_pod
info=("$root/build/moectl" info --server="127.0.0.1:$port" --tls-ca=made-ca.crt)
"${info[@]}" --token-file=made-tokens | grep description
refused Bearer "${info[@]}"
for host in moed.moe.svc moed-0.moed.moe.svc moed-s1-7.moed.moe.svc.cluster.local; do
  openssl verify -CAfile made-ca.crt -verify_hostname $host pod/etc/moed/tls/tls.crt
done
kill $!
wait $!

say "Mutual TLS, tokens and autoscaling, on the CPU"
# One self-signed certificate serves as the server's, the client's and the authority's.
openssl req -x509 -newkey rsa:2048 -nodes -keyout tls.key -out tls.crt -subj /CN=moed \
  -addext subjectAltName=IP:127.0.0.1 2>/dev/null
openssl rand -hex 16 >tokens
kubectl create secret tls server-tls --cert=tls.crt --key=tls.key
kubectl create secret generic client-ca --from-file=ca.crt=tls.crt
kubectl create secret generic tokens --from-file=tokens
port=$(free_port)
deploy --set device=cpu,autoscaling.enabled=true,port="$port" \
  --set metrics.enabled=true,metrics.port="$(free_port)" \
  --set tls.secretName=server-tls,tls.clientCaSecretName=client-ca,tokens.secretName=tokens \
  --set 'extraArgs={--streams=3},nodeSelector.pool=moe,tolerations[0].operator=Exists'
expect GPUs "" "$(container resources.limits)"
expect "what is scaled" StatefulSet/moed \
  "$(field horizontalpodautoscaler '.spec.scaleTargetRef.kind}/{.spec.scaleTargetRef.name')"
run_pod
info=("$root/build/moectl" info --server="127.0.0.1:$port" --tls-ca=tls.crt)
"${info[@]}" --tls-cert=tls.crt --tls-key=tls.key --token-file=tokens | grep '"streams": 3'
refused Bearer "${info[@]}" --tls-cert=tls.crt --tls-key=tls.key
refused moectl "${info[@]}" --token-file=tokens

say "Two shards with a placement"
deploy --set shards=2,replicas=2,model.claimName=models,shardOverrides.1.device=cpu \
  --set-file model.placement="$root/tests/cases/placements/granite-v1.json"
expect "the shards" "moed-s0 moed-s1" "$(kubectl get statefulset -o jsonpath='{.items[*].metadata.name}')"
expect "the budgets" "shard-0 shard-1" \
  "$(kubectl get pdb -o jsonpath='{.items[*].spec.selector.matchLabels.app\.kubernetes\.io/component}')"
expect "the service's selector" "$labels" "$(field service .spec.selector)"

say "Removing"
helm uninstall moed
expect "what is left" "" "$(kubectl get statefulset,service,pdb,hpa -o name)$(kubectl get secret,configmap -l app.kubernetes.io/name=moed -o name)"
