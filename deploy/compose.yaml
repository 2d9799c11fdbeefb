# One server:           docker compose -f deploy/compose.yaml --profile cuda up     or --profile cpu
# Two shards:           docker compose -f deploy/compose.yaml --profile shards up
# Each with a replica:  docker compose -f deploy/compose.yaml --profile replicas up
#
# Shards run on the CPU, unless you add -f deploy/compose.cuda.yaml. Add --profile monitoring for
# Prometheus and Grafana. These variables choose the model:
#   MOED_MODELS     an absolute path to mount at /models; by default the volume `models`
#   MOED_MODEL      a hub name, if that is a Hugging Face cache, or a folder such as /models/NAME
#   MOED_PLACEMENT  optional: the absolute path of a file from `moectl place`, for two shards
#
# The image's health check allows 30 minutes for loading. Ports are published on loopback only, so
# the servers run with --insecure. Before publishing one further, replace that with TLS and tokens.
name: moed

x-server: &server
  ports: ["127.0.0.1:50051:50051"]
  # Other containers find all servers at dns:///moed:50051.
  networks:
    default:
      aliases: [moed]
  restart: unless-stopped
  read_only: true
  environment: {HF_HUB_CACHE: /models}
  volumes: ["socket:/run/moed", &models "${MOED_MODELS:-models}:/models:ro"]
  # For a client that joins with `ipc: service:NAME`, to map buffers and share regions.
  ipc: shareable
  shm_size: 4gb
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-cpu-server: &cpu-server
  <<: *server
  image: moed:cpu
  build:
    context: ..
    args: {VARIANT: cpu}

x-shard: &shard
  <<: *cpu-server
  # Each has a socket of its own, for the health check.
  volumes:
    - /run/moed
    - *models
    - ${MOED_PLACEMENT:-/dev/null}:/etc/moed/placement.json:ro

volumes:
  socket:
  models:

services:
  cuda:
    <<: *server
    profiles: [cuda]
    image: moed
    build: ..
    command: >-
      --device=cuda:0 --insecure --metrics-listen=0.0.0.0:9464
      ${MOED_MODEL:+"--model=$MOED_MODEL"}
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: 1, capabilities: [gpu]}

  cpu:
    <<: *cpu-server
    profiles: [cpu]
    command: >-
      --device=cpu --insecure --metrics-listen=0.0.0.0:9464
      ${MOED_MODEL:+"--model=$MOED_MODEL"}

  shard-0:
    <<: *shard
    profiles: [shards, replicas]
    ports: ["127.0.0.1:50060:50051"]
    command: &shard-0 >-
      --shard=0/2 "--model=${MOED_MODEL:-/models}" --insecure --metrics-listen=0.0.0.0:9464
      ${MOED_PLACEMENT:+--placement=/etc/moed/placement.json}

  shard-1:
    <<: *shard
    profiles: [shards, replicas]
    ports: ["127.0.0.1:50061:50051"]
    command: &shard-1 >-
      --shard=1/2 "--model=${MOED_MODEL:-/models}" --insecure --metrics-listen=0.0.0.0:9464
      ${MOED_PLACEMENT:+--placement=/etc/moed/placement.json}

  replica-0:
    <<: *shard
    profiles: [replicas]
    ports: ["127.0.0.1:50062:50051"]
    command: *shard-0

  replica-1:
    <<: *shard
    profiles: [replicas]
    ports: ["127.0.0.1:50063:50051"]
    command: *shard-1

  prometheus:
    profiles: [monitoring]
    image: prom/prometheus:v3.5.0
    volumes: ["./prometheus.yaml:/etc/prometheus/prometheus.yml:ro"]

  grafana:
    profiles: [monitoring]
    image: grafana/grafana:12.1.0
    ports: ["127.0.0.1:3000:3000"]
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
    volumes:
      - ./grafana/datasources.yaml:/etc/grafana/provisioning/datasources/moed.yaml:ro
      - ./grafana/dashboards.yaml:/etc/grafana/provisioning/dashboards/moed.yaml:ro
      - ./grafana/moed.json:/etc/grafana/moed/moed.json:ro
