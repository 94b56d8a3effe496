# Gives all the host's GPUs to one agent: docker compose -f compose.yaml -f compose.gpu.yaml up
# With a container for each GPU, NCCL could use neither shared memory nor the GPUs' own links.

services:
  agent-1:
    image: grouphead:cuda
    build:
      context: ..
      dockerfile: deploy/Dockerfile
      target: cuda
      args:
        CUDA_EXTRA: ${GROUPHEAD_CUDA_EXTRA:-cuda12}
        PACKAGES: "${GROUPHEAD_PACKAGES:- }"
    command: agent --work /var/lib/grouphead/work --cpu-workers ${GROUPHEAD_CPU_WORKERS:-0}
    environment:
      GROUPHEAD_CPU_SHARE: ${GROUPHEAD_CPU_SHARE:-1}
      # Compiled kernels then outlast the container.
      CUPY_CACHE_DIR: /var/lib/grouphead/work/kernels
    shm_size: 8gb
    ulimits:
      memlock: -1
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: all, capabilities: [gpu]}

  agent-2:
    profiles: [second-agent]
