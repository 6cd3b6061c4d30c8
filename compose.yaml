# A fleet on one host. docs/deployment.md lists the variables, which go in a .env file beside this one.
name: omni-gateway

x-service: &service
  restart: unless-stopped
  security_opt: [no-new-privileges:true]
  logging:
    driver: local

x-environment: &environment
  GATEWAY_CONFIG: /etc/omni-gateway.toml
  GATEWAY_REDIS_URL: redis://:${REDIS_PASSWORD:?set it in .env, to letters and digits}@redis:6379

x-config: &config ${GATEWAY_CONFIG_FILE:-./deploy/gateway.toml}:/etc/omni-gateway.toml:ro

x-gateway: &gateway
  <<: *service
  build:
    context: .
  cap_drop: [ALL]
  # Longer than queue.drain_s and queue.lease_s together, or Docker would kill a process that is still draining.
  stop_grace_period: 45s

x-worker: &worker
  <<: *gateway
  environment:
    <<: *environment
    HF_TOKEN:
  volumes: [*config, models:/home/gateway/.cache]
  networks:
    default:
      # Prometheus looks this name up to find every replica of every kind of worker.
      aliases: [workers]
  depends_on:
    redis: {condition: service_healthy}
  healthcheck:
    # The port opens at once, and this metric appears when the models are loaded.
    test: curl --fail --silent http://127.0.0.1:9100/ready
    interval: 10s
    timeout: 5s
    start_period: 1h

x-gpu-worker: &gpu-worker
  <<: *worker
  build:
    context: .
    args:
      TORCH: ${TORCH_CUDA:-cu130}
  deploy:
    resources:
      reservations:
        devices:
          - {driver: nvidia, count: all, capabilities: [gpu]}

x-redis: &redis
  <<: *service
  image: redis:7.4-alpine
  environment:
    REDISCLI_AUTH: ${REDIS_PASSWORD}
  healthcheck:
    test: redis-cli ping | grep PONG
    interval: 5s

x-if-enabled: &if-enabled {condition: service_started, required: false}

services:
  # Replicas cannot share a published port, so one proxy stands in front of them.
  proxy:
    <<: *service
    image: nginxinc/nginx-unprivileged:1.28-alpine
    ports: ["${GATEWAY_LISTEN:-127.0.0.1:8000}:8080"]
    volumes: [./deploy/nginx.conf:/etc/nginx/nginx.conf:ro]
    stop_grace_period: 45s
    depends_on:
      api: {condition: service_healthy}
    healthcheck:
      test: wget -q -O /dev/null http://127.0.0.1:8080/health
      interval: 10s

  api:
    <<: *gateway
    command: api --host 0.0.0.0 --port 8000
    environment:
      <<: *environment
      GATEWAY_API_KEYS: ${GATEWAY_API_KEYS:?set it in .env, to the keys that clients will send}
      GATEWAY_METRICS_KEY: ${GATEWAY_METRICS_KEY:?set it in .env, to a key for Prometheus}
      GATEWAY_VOICES_REDIS_URL: redis://:${REDIS_PASSWORD}@voices:6379
    volumes: [*config]
    # Services stop in the reverse order, so the workers are still there while the API finishes its replies.
    depends_on:
      redis: {condition: service_healthy}
      voices: {condition: service_healthy}
      worker: *if-enabled
      upstream: *if-enabled
      vibevoice: *if-enabled
      moss-voicegen: *if-enabled
      qwen3-omni: *if-enabled
      minicpm-v: *if-enabled
      personaplex: *if-enabled
    healthcheck:
      test: curl --fail --silent http://127.0.0.1:8000/health
      interval: 5s
      timeout: 5s
      start_period: 60s

  # Prompts and audio pass through here, so it keeps nothing on disk.
  redis:
    <<: *redis
    command: [redis-server, --requirepass, "${REDIS_PASSWORD}", --appendonly, "no", --save, ""]
    volumes: [{type: tmpfs, target: /data}]

  voices:
    <<: *redis
    command: [redis-server, --requirepass, "${REDIS_PASSWORD}", --appendonly, "yes", --save, ""]
    volumes: [redis:/data]
    # In an upgrade, the service `redis` must first let go of this volume.
    depends_on:
      redis: {condition: service_healthy}

  worker:
    <<: *worker
    command: worker --metrics-port 9100 --device cpu --model ${CPU_MODELS:-piper whisper-base granite smolvlm smollm2}

  upstream:
    <<: *worker
    profiles: [upstream]
    command: worker --metrics-port 9100 --device cpu --model ${UPSTREAM_MODELS:-upstream}
    environment:
      <<: *environment
      UPSTREAM_API_KEY:
    extra_hosts: [host.docker.internal:host-gateway]

  vibevoice:
    <<: *gpu-worker
    profiles: [vibevoice]
    command: worker --metrics-port 9100 --device cuda:${VIBEVOICE_GPU:-0} --model vibevoice

  moss-voicegen:
    <<: *gpu-worker
    profiles: [moss-voicegen]
    command: worker --metrics-port 9100 --device cuda:${MOSS_VOICEGEN_GPU:-0} --model moss-voicegen

  qwen3-omni:
    <<: *gpu-worker
    profiles: [qwen3-omni]
    command: worker --metrics-port 9100 --device cuda:${QWEN3_OMNI_GPU:-0} --model qwen3-omni

  minicpm-v:
    <<: *gpu-worker
    profiles: [minicpm-v]
    command: worker --metrics-port 9100 --device cuda:${MINICPM_V_GPU:-0} --model minicpm-v

  personaplex:
    <<: *gpu-worker
    profiles: [personaplex]
    command: worker --metrics-port 9100 --device cuda:${PERSONAPLEX_GPU:-0} --model personaplex

  prometheus:
    <<: *service
    image: prom/prometheus:v3.5.0
    ports: ["127.0.0.1:9090:9090"]
    volumes: [./deploy/prometheus:/etc/prometheus:ro, prometheus:/prometheus]
    secrets: [metrics_key]
    healthcheck:
      test: wget -q -O /dev/null http://127.0.0.1:9090/-/ready
      interval: 10s

  grafana:
    <<: *service
    image: grafana/grafana:12.1.0
    ports: ["127.0.0.1:3000:3000"]
    environment:
      GF_SECURITY_ADMIN_PASSWORD: ${GRAFANA_PASSWORD:?set it in .env, to a password for the user admin}
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/omni-gateway.json
      GF_ANALYTICS_REPORTING_ENABLED: "false"
    volumes:
      - ./deploy/grafana/provisioning:/etc/grafana/provisioning:ro
      - ./deploy/grafana/dashboards:/etc/grafana/dashboards:ro
      - grafana:/var/lib/grafana
    healthcheck:
      test: wget -q -O /dev/null http://127.0.0.1:3000/api/health
      interval: 10s
      start_period: 60s

secrets:
  metrics_key: {environment: GATEWAY_METRICS_KEY}

volumes:
  models:
  redis:
  prometheus:
  grafana:
