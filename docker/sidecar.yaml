# stallscope's own services, which compose.yaml and overlay.yaml include. vLLM shares only volumes with them, so it
# starts and keeps running even if they fail.
x-image: &image
  build: {context: .., dockerfile: docker/Dockerfile, target: sidecar}
  # Any UID works on new volumes. The default is root, without capabilities, because volumes from 0.1.0 belong to root.
  user: ${STALLSCOPE_USER:-0}
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

services:
  stallscope-probe:
    <<: *image
    command: [install-probe, /opt/stallscope-probe]
    healthcheck: {disable: true}
    network_mode: none
    volumes: ["stallscope-probe:/opt/stallscope-probe"]

  stallscope:
    <<: *image
    env_file: [sidecar.env]
    environment:
      STALLSCOPE_MAKE_TOKEN: ${STALLSCOPE_MAKE_TOKEN:-on}
      STALLSCOPE_PAGE_URL: ${STALLSCOPE_PAGE_URL:-http://localhost:${STALLSCOPE_PORT:-9828}}
    ports: ["${STALLSCOPE_BIND:-127.0.0.1}:${STALLSCOPE_PORT:-9828}:9828"]
    volumes: ["stallscope-journals:/run/stallscope", "stallscope-incidents:/var/lib/stallscope"]
    restart: unless-stopped

volumes:
  stallscope-probe: {}
  stallscope-incidents: {}
  stallscope-journals:
    driver_opts: {type: tmpfs, device: tmpfs, o: "size=512m,mode=1777"}
