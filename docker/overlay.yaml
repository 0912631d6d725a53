# Adds stallscope to your own service called `vllm`:
#   STALLSCOPE_HOME=/path/to/stallscope docker compose -f compose.yaml -f /path/to/stallscope/docker/overlay.yaml up
include:
  - ${STALLSCOPE_HOME:?set it to your checkout of stallscope}/docker/sidecar.yaml

services:
  vllm:
    environment:
      PYTHONPATH: /opt/stallscope-probe  # if your service sets one, add this folder to it here
      STALLSCOPE_DIR: /run/stallscope
    volumes: ["stallscope-probe:/opt/stallscope-probe:ro", "stallscope-journals:/run/stallscope"]
    depends_on:
      stallscope-probe: {condition: service_completed_successfully, required: false}
