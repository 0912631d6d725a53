# stallscope's own services, which compose.yaml and overlay.yaml include.
x-image: &image
  build: {context: .., dockerfile: docker/Dockerfile, target: sidecar}
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

services:
  # The kernel ends a PID namespace with its first process. Were that vLLM, the sidecar would die just when it matters.
  stallscope-pids:
    <<: *image
    init: true
    entrypoint: [sleep, infinity]
    healthcheck: {disable: true}
    network_mode: none
    restart: unless-stopped

  stallscope-probe:
    <<: *image
    command: [install-probe, /opt/stallscope-probe]
    healthcheck: {disable: true}
    network_mode: none
    volumes: ["stallscope-probe:/opt/stallscope-probe"]

  stallscope:
    <<: *image
    pid: service:stallscope-pids
    cap_add: [SYS_PTRACE]
    depends_on: [stallscope-pids]
    environment:
      STALLSCOPE_TOKEN: ${STALLSCOPE_TOKEN:-}
      STALLSCOPE_ON_HANG: ${STALLSCOPE_ON_HANG:-report}
      STALLSCOPE_PEERS: ${STALLSCOPE_PEERS:-}
    ports: ["${STALLSCOPE_BIND:-127.0.0.1}:9828:9828"]
    volumes: ["stallscope-journals:/run/stallscope", "stallscope-incidents:/var/lib/stallscope"]
    restart: unless-stopped

volumes:
  stallscope-probe: {}
  stallscope-incidents: {}
  stallscope-journals:
    driver_opts: {type: tmpfs, device: tmpfs, o: "size=512m,mode=1777"}
