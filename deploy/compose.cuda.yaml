# Gives each shard and replica of compose.yaml a GPU of its own. One that you leave out here stays
# on the CPU. Usage: docker compose -f deploy/compose.yaml -f deploy/compose.cuda.yaml ...
x-on-gpu: &on-gpu
  image: moed
  build:
    args: {VARIANT: cuda}

services:
  shard-0:
    <<: *on-gpu
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, device_ids: ["0"], capabilities: [gpu]}]

  shard-1:
    <<: *on-gpu
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, device_ids: ["1"], capabilities: [gpu]}]

  replica-0:
    <<: *on-gpu
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, device_ids: ["2"], capabilities: [gpu]}]

  replica-1:
    <<: *on-gpu
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, device_ids: ["3"], capabilities: [gpu]}]
