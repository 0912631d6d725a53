# On GPUs:      MODEL=Qwen/Qwen3-8B TP=2 docker compose up
# Without one:  docker compose up demo
name: stallscope

include: [sidecar.yaml]

x-watched: &watched
  restart: unless-stopped
  depends_on:
    stallscope-probe: {condition: service_completed_successfully, required: false}

services:
  vllm:
    <<: *watched
    image: vllm/vllm-openai:${VLLM_VERSION:-v0.35.0}
    entrypoint: [vllm, serve]
    command: ["${MODEL:-Qwen/Qwen3-0.6B}", --tensor-parallel-size, "${TP:-1}"]
    shm_size: 16gb
    environment:
      PYTHONPATH: /opt/stallscope-probe
      STALLSCOPE_DIR: /run/stallscope
      STALLSCOPE_PATCHES: ${STALLSCOPE_PATCHES:-auto}
      HF_TOKEN: ${HF_TOKEN:-}
    ports: ["${VLLM_BIND:-127.0.0.1}:8000:8000"]
    volumes:
      - stallscope-probe:/opt/stallscope-probe:ro
      - stallscope-journals:/run/stallscope
      - models:/root/.cache/huggingface
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: all, capabilities: [gpu]}]

  # A miniature engine that serves, hangs and starts again, over and over.
  demo:
    <<: *watched
    profiles: [demo]
    build: {context: .., dockerfile: docker/Dockerfile, target: demo}
    cap_drop: [ALL]
    volumes: ["stallscope-journals:/run/stallscope"]
    depends_on: [stallscope, prometheus, alertmanager, grafana]

  prometheus:
    image: prom/prometheus:v3.5.0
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
