apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: vllm
  labels: {stallscope/watch: "true"}
spec:
  replicas: 2
  serviceName: vllm-nodes
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app: vllm}
  template:
    metadata:
      labels: {app: vllm}
    spec:
      enableServiceLinks: false
      containers:
        - name: vllm
          image: vllm/vllm-openai:v0.35.0
          command:
            - sh
            - -c
            - >-
              exec vllm serve Qwen/Qwen3-235B-A22B --tensor-parallel-size 8 --pipeline-parallel-size 2
              --nnodes 2 --node-rank "$NODE" --master-addr vllm-0.vllm-nodes `[ "$NODE" = 0 ] || echo --headless`
          env:
            - {name: STALLSCOPE_DEPLOYMENT, value: vllm}  # the same on every node, so that one hang fires one alert
            - {name: STALLSCOPE_PEERS, value: vllm-nodes}
            - name: NODE
              valueFrom: {fieldRef: {fieldPath: "metadata.labels['apps.kubernetes.io/pod-index']"}}
          # The pod is ready if vLLM's /health gives 200 and stallscope's /ready does not give 503. So a sidecar that
          # does not answer never drains the pod.
          readinessProbe:
            periodSeconds: 3
            timeoutSeconds: 6
            failureThreshold: 2
            exec:
              command:
                - python3
                - -ISc
                - |
                  import http.client, os, sys
                  def status(port, path):
                      try:
                          connection = http.client.HTTPConnection("localhost", port, timeout=2)
                          connection.request("GET", path)
                          return connection.getresponse().status
                      except (OSError, http.client.HTTPException):
                          return None
                  is_down = os.environ["NODE"] == "0" and status(8000, "/health") != 200  # only the first node listens
                  sys.exit(is_down or status(9828, "/ready") == 503)
          resources: {limits: {nvidia.com/gpu: "8"}}
          volumeMounts: [{name: shm, mountPath: /dev/shm}]
      volumes: [{name: shm, emptyDir: {medium: Memory}}]
---
# Its name resolves to every pod, ready or not: the sidecars must find each other while vLLM starts or hangs.
apiVersion: v1
kind: Service
metadata: {name: vllm-nodes}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {app: vllm}
  ports: [{name: stallscope, port: 9828}]
---
# Do not call this Service `vllm`. That would set VLLM_PORT in every pod, and vLLM would not start.
apiVersion: v1
kind: Service
metadata: {name: llm}
spec:
  selector: {app: vllm, apps.kubernetes.io/pod-index: "0"}
  ports: [{name: http, port: 8000}]
