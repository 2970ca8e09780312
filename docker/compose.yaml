# MODEL=org/repo:Q4_K_M docker compose -f docker/compose.yaml up cuda (or cpu)
# MODEL may also be a path under /models, which is the folder MODELS.

x-server: &server
  command: ["${MODEL:-ibm-granite/granite-3.1-1b-a400m-instruct}"]
  ports: ["127.0.0.1:10002:10002"]
  environment: [KTSERVE_API_KEY, HF_TOKEN]
  volumes:
    - cache:/home/ktserve/.cache
    - kernels:/home/ktserve/.triton
    - ${MODELS:-.}:/models:ro
  # The GPU reads experts from pinned RAM.
  ulimits: {memlock: -1}
  restart: on-failure:3

services:
  cpu:
    <<: *server
    profiles: [cpu]
    build: {context: .., dockerfile: docker/Dockerfile, target: cpu}

  cuda:
    <<: *server
    profiles: [cuda]
    build: {context: .., dockerfile: docker/Dockerfile, target: cuda}
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: all, capabilities: [gpu]}]

volumes:
  cache:
  kernels:
