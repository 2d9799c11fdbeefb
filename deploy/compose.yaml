# docker compose -f deploy/compose.yaml --profile cuda up      or --profile cpu
# Add --profile monitoring for Prometheus and Grafana. Ports are published on loopback only, so
# the servers run with --insecure. Before publishing one further, replace that with TLS and tokens.
name: moed

x-server: &server
  ports: ["127.0.0.1:50051:50051"]
  networks:
    default:
      aliases: [moed]
  restart: unless-stopped
  read_only: true
  volumes: ["socket:/run/moed"]
  # For a client that joins with `ipc: service:NAME`, to map buffers and share regions.
  ipc: shareable
  shm_size: 4gb
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

volumes:
  socket:

services:
  cuda:
    <<: *server
    profiles: [cuda]
    image: moed
    build: ..
    command: ["--device=cuda:0", "--insecure", "--metrics-listen=0.0.0.0:9464"]
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: 1, capabilities: [gpu]}

  cpu:
    <<: *server
    profiles: [cpu]
    image: moed:cpu
    build:
      context: ..
      args: {VARIANT: cpu}
    command: ["--device=cpu", "--insecure", "--metrics-listen=0.0.0.0:9464"]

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
