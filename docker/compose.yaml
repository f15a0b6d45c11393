# Writes demo shards, starts two workers on them, and trains one epoch from the workers:
#
#   export STREAMPACK_TOKEN=$(openssl rand -hex 32)
#   docker compose -f docker/compose.yaml run --build --rm trainer
#   docker compose -f docker/compose.yaml down --volumes
name: streampack

x-locked-down: &locked-down
  read_only: true
  tmpfs: ["/tmp:mode=1777"]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  build: {context: .., dockerfile: docker/Dockerfile, target: worker}

x-token: &token
  STREAMPACK_TOKEN: ${STREAMPACK_TOKEN:?set STREAMPACK_TOKEN to a secret that workers and trainer share}

x-worker: &worker
  <<: *locked-down
  environment: *token
  volumes: ["shards:/data:ro", "./demo.yaml:/etc/streampack/config.yaml:ro"]
  depends_on:
    shards: {condition: service_completed_successfully}
  restart: unless-stopped
  stop_grace_period: 30s
  mem_limit: 2g

services:
  shards:
    <<: *locked-down
    command: [streampack, demo, --out, /data/demo, --steps, "0"]
    volumes: ["shards:/data"]
    healthcheck: {disable: true}
  worker-a: *worker
  worker-b: *worker
  trainer:
    <<: *locked-down
    build: {context: .., dockerfile: docker/Dockerfile, target: trainer}
    environment: *token
    volumes: ["./demo.yaml:/etc/streampack/config.yaml:ro"]
    depends_on:
      worker-a: {condition: service_healthy}
      worker-b: {condition: service_healthy}

volumes:
  shards:
