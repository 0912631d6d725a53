# First: kubectl create secret generic stallscope --from-literal=token=$(openssl rand -hex 16)
apiVersion: leaderworkerset.x-k8s.io/v1
kind: LeaderWorkerSet
metadata: {name: qwen}
spec:
  replicas: 1
  networkConfig: {subdomainPolicy: UniquePerReplica}  # a headless Service for each group, which lists its peers
  leaderWorkerTemplate:
    size: 2
    workerTemplate:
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
          - name: vllm
            image: vllm/vllm-openai:v0.35.0
            command:
              - sh
              - -c
              - >-
                exec vllm serve Qwen/Qwen3-235B-A22B --tensor-parallel-size 8 --pipeline-parallel-size 2 --nnodes 2
                --node-rank "$LWS_WORKER_INDEX" --master-addr "$LWS_LEADER_ADDRESS" `[ "$LWS_WORKER_INDEX" = 0 ] || echo --headless`
            resources: {limits: {nvidia.com/gpu: "8"}}
            env:
              - {name: SET, valueFrom: {fieldRef: {fieldPath: "metadata.labels['leaderworkerset.sigs.k8s.io/name']"}}}
              - {name: GROUP, valueFrom: {fieldRef: {fieldPath: "metadata.labels['leaderworkerset.sigs.k8s.io/group-index']"}}}
              - {name: STALLSCOPE_PEERS, value: $(SET)-$(GROUP)}
              - {name: STALLSCOPE_DEPLOYMENT, value: $(SET)-$(GROUP)}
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
