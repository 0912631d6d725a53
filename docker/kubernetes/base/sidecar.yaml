apiVersion: apps/v1
kind: Deployment
metadata: {name: any}
spec:
  template:
    metadata:
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "9828"}
    spec:
      shareProcessNamespace: true
      initContainers:
        - name: stallscope-probe
          image: stallscope
          args: [install-probe, /opt/stallscope-probe]
          securityContext: {allowPrivilegeEscalation: false, readOnlyRootFilesystem: true, capabilities: {drop: [ALL]}}
          volumeMounts: [{name: stallscope-probe, mountPath: /opt/stallscope-probe}]
        # It has no readiness probe, which would count toward the pod's.
        - name: stallscope
          image: stallscope
          restartPolicy: Always
          args: [serve, --host, 0.0.0.0]
          env:
            - name: STALLSCOPE_TOKEN
              valueFrom: {secretKeyRef: {name: stallscope, key: token}}
          ports: [{name: stallscope, containerPort: 9828}]
          resources: {requests: {cpu: 50m, memory: 128Mi}, limits: {memory: 512Mi}}
          securityContext:
            runAsUser: 0
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL], add: [SYS_PTRACE]}
          volumeMounts:
            - {name: stallscope-journals, mountPath: /run/stallscope}
            - {name: stallscope-incidents, mountPath: /var/lib/stallscope}
      containers:
        - name: vllm
          env:
            - {name: PYTHONPATH, value: /opt/stallscope-probe}
            - {name: STALLSCOPE_DIR, value: /run/stallscope}
          volumeMounts:
            - {name: stallscope-probe, mountPath: /opt/stallscope-probe, readOnly: true}
            - {name: stallscope-journals, mountPath: /run/stallscope}
      volumes:
        - {name: stallscope-probe, emptyDir: {}}
        - {name: stallscope-journals, emptyDir: {medium: Memory, sizeLimit: 512Mi}}
        # It outlives a container's restart, but not the pod. Put a claim here to keep incidents longer.
        - {name: stallscope-incidents, emptyDir: {}}
