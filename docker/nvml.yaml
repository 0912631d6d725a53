# Lets the sidecar read the GPUs' figures: docker compose -f compose.yaml -f nvml.yaml up
services:
  stallscope:
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: all, capabilities: [gpu, utility]}]
    environment:
      NVIDIA_DRIVER_CAPABILITIES: utility
