# Values for the chart llm-d-modelservice. Repeat `decode` as `prefill` if you run that.
# First: kubectl create secret generic stallscope --from-literal=token=$(openssl rand -hex 16)
modelArtifacts:
  name: Qwen/Qwen3-235B-A22B
  uri: hf://Qwen/Qwen3-235B-A22B
  labels: {llm-d.ai/inference-serving: "true", stallscope/watch: "true"}
multinode: true  # without it, leave out SET and STALLSCOPE_PEERS
prefill: {create: false}
decode:
  parallelism: {tensor: 8, data: 2, dataLocal: 1, workers: 2}
  initContainers:
    - name: stallscope-probe
      image: registry.example/stallscope:0.3.0
      command: [sh, -c, "stallscope install-probe --with-sidecar /opt/stallscope-probe || true"]  # vLLM starts in any case
      resources: {requests: {cpu: 500m, memory: 256Mi}, limits: {cpu: 500m, memory: 256Mi}}
      securityContext:
        runAsUser: 65532
        runAsNonRoot: true
        allowPrivilegeEscalation: false
        readOnlyRootFilesystem: true
        capabilities: {drop: [ALL]}
        seccompProfile: {type: RuntimeDefault}
      volumeMounts: [{name: stallscope-probe, mountPath: /opt/stallscope-probe}]
  containers:
    - name: vllm
      image: vllm/vllm-openai:v0.35.0
      modelCommand: vllmServe
      mountModelVolume: true
      env:
        - {name: SET, valueFrom: {fieldRef: {fieldPath: "metadata.labels['leaderworkerset.sigs.k8s.io/name']"}}}
        - {name: STALLSCOPE_PEERS, value: $(SET)}  # the headless Service of the whole set
        - {name: STALLSCOPE_DEPLOYMENT, value: qwen-decode}
        - {name: PYTHONPATH, value: /opt/stallscope-probe}
        - {name: STALLSCOPE_AUTOSTART, value: "on"}
        - {name: STALLSCOPE_HOST, value: 0.0.0.0}
        - {name: STALLSCOPE_DIR, value: /run/stallscope}
        - {name: STALLSCOPE_STATE_DIR, value: /var/lib/stallscope}
        - {name: STALLSCOPE_TOKEN, valueFrom: {secretKeyRef: {name: stallscope, key: token, optional: true}}}
      volumeMounts:
        - {name: stallscope-probe, mountPath: /opt/stallscope-probe, readOnly: true}
        - {name: stallscope-journals, mountPath: /run/stallscope}
        - {name: stallscope-incidents, mountPath: /var/lib/stallscope}
  volumes:
    - {name: stallscope-probe, emptyDir: {}}
    - {name: stallscope-journals, emptyDir: {medium: Memory, sizeLimit: 512Mi}}
    - {name: stallscope-incidents, emptyDir: {}}
