# Run `vllm serve … --distributed-executor-backend ray` on the head. A pod's sidecar starts with its first vLLM process,
# so the Service must list only pods that get one: an absent peer makes the status `unknown`.
# First: kubectl create secret generic stallscope --from-literal=token=$(openssl rand -hex 16)
apiVersion: ray.io/v1
kind: RayCluster
metadata: {name: qwen}
spec:
  headGroupSpec:
    rayStartParams: {}
    template: &pod
      metadata:
        labels: {stallscope/watch: "true"}
      spec:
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
          - name: ray
            image: registry.example/vllm-with-ray:v0.35.0
            resources: {limits: {nvidia.com/gpu: "8"}}
            env:
              - {name: STALLSCOPE_PEERS, value: qwen-peers}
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
  workerGroupSpecs:
    - {groupName: gpus, replicas: 1, rayStartParams: {}, template: *pod}
---
apiVersion: v1
kind: Service
metadata: {name: qwen-peers}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {ray.io/cluster: qwen}
  ports: [{name: stallscope, port: 9828}]
