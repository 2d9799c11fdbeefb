image:
  # Where you pushed the image that the Dockerfile builds.
  repository: moed
  # By default, the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# The parts that each layer's experts are split into. Each is a StatefulSet.
shards: 1
# Servers for each shard. Ignored with autoscaling.
replicas: 1
# By shard number, values that replace those of this file: replicas, device, gpuResource, resources,
# extraArgs, runtimeClassName, nodeSelector, tolerations, affinity and topologySpreadConstraints.
# Such as {"1": {device: cpu, resources: {requests: {cpu: "32", memory: 600Gi}}}}.
shardOverrides: {}

# cuda gives each server one GPU; cpu gives it none.
device: cuda
# The resource by which the device plugin offers GPUs, such as nvidia.com/mig-3g.40gb.
gpuResource: nvidia.com/gpu

model:
  # A PersistentVolumeClaim that holds a checkpoint, and that all servers can mount to read. Empty
  # serves no model. With `cpu`, add the weights to the memory in `resources`.
  claimName: ""
  # The checkpoint's folder in that volume.
  path: ""
  # Such as "0-29". Empty serves all the MoE layers.
  layers: ""
  # The text of a file from `moectl place`: --set-file model.placement=FILE. Empty splits by index.
  placement: ""
  # A server that has not loaded its weights by then is restarted.
  loadSeconds: 1800

port: 50051

# true makes no certificate and no token, so that without the Secrets below every pod in the cluster
# can call, in plain text.
insecure: false

tls:
  # A kubernetes.io/tls Secret. Empty makes a certificate, and puts its authority in NAME-client.
  secretName: ""
  # A Secret with the key ca.crt. Clients must then show a certificate that it signed.
  clientCaSecretName: ""

tokens:
  # A Secret with the key `tokens`: bearer tokens, one a line. Empty makes a token, and puts it in
  # NAME-client, unless clients must show a certificate.
  secretName: ""

metrics:
  # Every pod in the cluster can read them, unless a NetworkPolicy says otherwise.
  enabled: false
  port: 9464
  # Needs the Prometheus operator. Without it, the pods' prometheus.io annotations serve.
  podMonitor: false

# How long a stopping server goes on serving, so that clients find the others first.
leaveSeconds: 5
# How long it then waits for running calls.
drainSeconds: 10

# More flags, such as --streams=16.
extraArgs: []

resources:
  requests:
    cpu: "4"
    memory: 4Gi

# More containers for each pod. They get the server's socket, /run/moed/moed.sock, its /dev/shm,
# and its tokens in /etc/moed/tokens/tokens.
sidecars: []
# The size of /dev/shm, which holds the sidecars' regions and the CPU device's exported buffers. What
# is used of it counts as the pod's memory.
sharedMemory: 4Gi

# This and autoscaling apply to each shard by itself.
disruptionBudget:
  enabled: true
  maxUnavailable: 1

autoscaling:
  enabled: false
  minReplicas: 1
  maxReplicas: 8
  # As in a HorizontalPodAutoscaler. Moving messages keeps the CPUs busy long before the GPU.
  metrics:
    - type: Resource
      resource:
        name: cpu
        target: {type: Utilization, averageUtilization: 70}

runtimeClassName: ""
priorityClassName: ""
podAnnotations: {}
podLabels: {}
nodeSelector: {}
tolerations: []
affinity: {}
topologySpreadConstraints: []
