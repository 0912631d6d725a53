# On GPUs:      MODEL=Qwen/Qwen3-8B TP=2 docker compose up
# Without one:  docker compose up demo
name: stallscope

include: [sidecar.yaml]

services:
  vllm:
    image: vllm/vllm-openai:${VLLM_VERSION:-v0.35.0}
    entrypoint: [vllm, serve]
    command: ["${MODEL:-Qwen/Qwen3-0.6B}", --tensor-parallel-size, "${TP:-1}"]
    shm_size: 16gb
    env_file: [probe.env]
    environment:
      STALLSCOPE_DIR: /run/stallscope
      HF_TOKEN: ${HF_TOKEN:-}
    ports: ["${VLLM_BIND:-127.0.0.1}:8000:8000"]
    volumes:
      - ./ld.so.preload:/etc/ld.so.preload:ro  # adds the probe to PYTHONPATH: see preload.c
      - stallscope-probe:/opt/stallscope-probe:ro
      - stallscope-journals:/run/stallscope
      - models:/root/.cache/huggingface
    depends_on:
      stallscope-probe: {condition: service_completed_successfully, required: false}
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: all, capabilities: [gpu]}]
    restart: unless-stopped

  # A miniature engine that serves, hangs and starts again, over and over. It runs its own sidecar in place of the
  # service `stallscope`, so its incidents are lost when it stops.
  demo:
    profiles: [demo]
    build: {context: .., dockerfile: docker/Dockerfile, target: demo}
    entrypoint: [sh, -c, "stallscope serve --host 0.0.0.0 & exec stallscope demo --stay"]
    env_file: [sidecar.env]
    environment:
      STALLSCOPE_MAKE_TOKEN: "on"
      STALLSCOPE_PAGE_URL: ${STALLSCOPE_PAGE_URL:-http://localhost:${STALLSCOPE_PORT:-9828}}
    ports: ["${STALLSCOPE_BIND:-127.0.0.1}:${STALLSCOPE_PORT:-9828}:9828"]
    networks:
      default: {aliases: [stallscope]}
    tmpfs: ["/run/stallscope:mode=1777", "/var/lib/stallscope:mode=1777"]
    cap_drop: [ALL]
    # `docker compose down` skips a service that has a profile. Sharing Prometheus's PID namespace makes this one
    # exit when Prometheus does.
    pid: service:prometheus
    depends_on: [prometheus, alertmanager, grafana]

  prometheus:
    image: prom/prometheus:v3.5.0
    command:
      - --config.file=/etc/prometheus/prometheus.yml
      - --storage.tsdb.path=/prometheus
      # By default, samples from before `docker compose down` would count as current for five minutes.
      - --query.lookback-delta=15s
    ports: ["127.0.0.1:9090:9090"]
    environment:
      STALLSCOPE_RUNBOOK_URL: ${STALLSCOPE_RUNBOOK_URL:-}
    volumes:
      - ./prometheus/prometheus.yaml:/etc/prometheus/prometheus.yml:ro
      - ../dashboards/alerts.yaml:/etc/prometheus/alerts.yaml:ro
      - prometheus:/prometheus
    restart: unless-stopped

  alertmanager:
    image: prom/alertmanager:v0.28.1
    ports: ["127.0.0.1:9093:9093"]
    volumes: ["./alertmanager/alertmanager.yaml:/etc/alertmanager/alertmanager.yml:ro", "alertmanager:/alertmanager"]
    restart: unless-stopped

  grafana:
    image: grafana/grafana:12.1.0
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/fleet.json
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ./grafana/datasource.yaml:/etc/grafana/provisioning/datasources/stallscope.yaml:ro
      - ./grafana/dashboards.yaml:/etc/grafana/provisioning/dashboards/stallscope.yaml:ro
      - ../dashboards/grafana:/etc/grafana/dashboards:ro
    restart: unless-stopped

volumes:
  models: {}
  prometheus: {}
  alertmanager: {}
