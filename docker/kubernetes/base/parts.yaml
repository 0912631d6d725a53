# What the component adds to a pod. This object itself is not applied.
apiVersion: v1
kind: Pod
metadata:
  name: stallscope-parts
  annotations: {config.kubernetes.io/local-config: "true"}
spec:
  initContainers:
    - name: stallscope-probe
      image: stallscope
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
      env:  # each becomes its STALLSCOPE_ setting, unless the container has that already: see docker/preload.c
        - {name: STALLSCOPE_DEFAULT_AUTOSTART, value: "on"}
        - {name: STALLSCOPE_DEFAULT_HOST, value: "::"}
        - {name: STALLSCOPE_DEFAULT_DIR, value: /run/stallscope}
        - {name: STALLSCOPE_DEFAULT_STATE_DIR, value: /var/lib/stallscope}
        - {name: STALLSCOPE_DEFAULT_NODE, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
        - {name: STALLSCOPE_DEFAULT_TOKEN, valueFrom: {secretKeyRef: {name: stallscope, key: token, optional: true}}}
      volumeMounts:
        - {name: stallscope-probe, mountPath: /opt/stallscope-probe, readOnly: true}
        - {name: stallscope-probe, mountPath: /etc/ld.so.preload, subPath: ld.so.preload, readOnly: true}
        - {name: stallscope-journals, mountPath: /run/stallscope}
        - {name: stallscope-incidents, mountPath: /var/lib/stallscope}
  volumes:
    - {name: stallscope-probe, emptyDir: {}}
    - {name: stallscope-journals, emptyDir: {medium: Memory, sizeLimit: 512Mi}}
    # It outlives a container's restart, but not the pod. STALLSCOPE_BUNDLE_URL keeps incidents longer.
    - {name: stallscope-incidents, emptyDir: {}}
