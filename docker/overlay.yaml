# Adds stallscope to your own service called `vllm`:
#   STALLSCOPE_HOME=/path/to/stallscope docker compose -f compose.yaml -f /path/to/stallscope/docker/overlay.yaml up
include:
  - ${STALLSCOPE_HOME:?set it to your checkout of stallscope}/docker/sidecar.yaml

services:
  vllm:
    env_file: ["${STALLSCOPE_HOME}/docker/probe.env"]
    environment:
      STALLSCOPE_DIR: /run/stallscope
    volumes:
      - ${STALLSCOPE_HOME}/docker/ld.so.preload:/etc/ld.so.preload:ro  # adds the probe to PYTHONPATH: see preload.c
      - stallscope-probe:/opt/stallscope-probe:ro
      - stallscope-journals:/run/stallscope
    depends_on:
      stallscope-probe: {condition: service_completed_successfully, required: false}
