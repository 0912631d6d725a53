# A model on one pod. For one that spans pods, KServe makes a LeaderWorkerSet: see leaderworkerset.yaml for its peers.
# First: kubectl create secret generic stallscope --from-literal=token=$(openssl rand -hex 16)
apiVersion: serving.kserve.io/v1beta1
kind: InferenceService
metadata:
  name: qwen
  # In KServe's default mode, Knative refuses init containers unless kubernetes.podspec-init-containers is on.
  annotations: {serving.kserve.io/deploymentMode: RawDeployment}
spec:
  predictor:
    labels: {stallscope/watch: "true"}
    initContainers:
      - name: stallscope-probe
        image: registry.example/stallscope:0.3.0
        command: [sh, -c, "stallscope install-probe --with-sidecar /opt/stallscope-probe || true"]  # vLLM starts in any case
        resources: {requests: {cpu: 500m, memory: 256Mi}, limits: {cpu: 500m, memory: 256Mi}}
        securityContext:
          runAsNonRoot: true
          allowPrivilegeEscalation: false
          readOnlyRootFilesystem: true
          capabilities: {drop: [ALL]}
          seccompProfile: {type: RuntimeDefault}
        volumeMounts: [{name: stallscope-probe, mountPath: /opt/stallscope-probe}]
    containers:
      - name: kserve-container
        image: vllm/vllm-openai:v0.35.0
        command: [vllm, serve, Qwen/Qwen3-8B, --tensor-parallel-size, "2", --port, "8080"]
        resources:  # KServe would fill in one CPU and 2Gi
          requests: {cpu: "8", memory: 32Gi, nvidia.com/gpu: "2"}
          limits: {cpu: "8", memory: 32Gi, nvidia.com/gpu: "2"}
        env:
          - {name: STALLSCOPE_AUTOSTART, value: "on"}
          - {name: STALLSCOPE_HOST, value: "::"}
          - {name: STALLSCOPE_DIR, value: /run/stallscope}
          - {name: STALLSCOPE_STATE_DIR, value: /var/lib/stallscope}
          - {name: STALLSCOPE_NODE, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
          - {name: STALLSCOPE_TOKEN, valueFrom: {secretKeyRef: {name: stallscope, key: token, optional: true}}}
        volumeMounts:
          - {name: shm, mountPath: /dev/shm}
          - {name: stallscope-probe, mountPath: /opt/stallscope-probe, readOnly: true}
          - {name: stallscope-probe, mountPath: /etc/ld.so.preload, subPath: ld.so.preload, readOnly: true}
          - {name: stallscope-journals, mountPath: /run/stallscope}
          - {name: stallscope-incidents, mountPath: /var/lib/stallscope}
    volumes:
      - {name: shm, emptyDir: {medium: Memory}}
      - {name: stallscope-probe, emptyDir: {}}
      - {name: stallscope-journals, emptyDir: {medium: Memory, sizeLimit: 512Mi}}
      - {name: stallscope-incidents, emptyDir: {}}
