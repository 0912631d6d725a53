# Values for the chart vllm-stack. It takes one init container for each model, and ignores its securityContext.
# First: kubectl create secret generic stallscope --from-literal=token=$(openssl rand -hex 16)
servingEngineSpec:
  modelSpec:
    - name: qwen
      repository: vllm/vllm-openai
      tag: v0.35.0
      modelURL: Qwen/Qwen3-8B
      replicaCount: 1
      requestCPU: 8
      requestMemory: 32Gi
      requestGPU: 2
      vllmConfig: {tensorParallelSize: 2}
      podLabels: {stallscope/watch: "true"}
      initContainer:
        name: stallscope-probe
        image: registry.example/stallscope:0.3.0
        command: [sh, -c, "stallscope install-probe --with-sidecar /opt/stallscope-probe || true"]  # vLLM starts in any case
        resources: {requests: {cpu: 500m, memory: 256Mi}, limits: {cpu: 500m, memory: 256Mi}}
        extraVolumeMounts: [{name: stallscope-probe, mountPath: /opt/stallscope-probe}]
      env:
        - {name: STALLSCOPE_AUTOSTART, value: "on"}
        - {name: STALLSCOPE_HOST, value: "::"}
        - {name: STALLSCOPE_DIR, value: /run/stallscope}
        - {name: STALLSCOPE_STATE_DIR, value: /var/lib/stallscope}
        - {name: STALLSCOPE_NODE, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
        - {name: STALLSCOPE_TOKEN, valueFrom: {secretKeyRef: {name: stallscope, key: token, optional: true}}}
      extraVolumeMounts:
        - {name: stallscope-probe, mountPath: /opt/stallscope-probe, readOnly: true}
        - {name: stallscope-probe, mountPath: /etc/ld.so.preload, subPath: ld.so.preload, readOnly: true}
        - {name: stallscope-journals, mountPath: /run/stallscope}
        - {name: stallscope-incidents, mountPath: /var/lib/stallscope}
      extraVolumes:
        - {name: stallscope-probe, emptyDir: {}}
        - {name: stallscope-journals, emptyDir: {medium: Memory, sizeLimit: 512Mi}}
        - {name: stallscope-incidents, emptyDir: {}}
