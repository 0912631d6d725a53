apiVersion: apps/v1
kind: Deployment
metadata:
  name: vllm
  labels: {stallscope/watch: "true"}
spec:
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
          command: [vllm, serve, Qwen/Qwen3-8B, --tensor-parallel-size, "2"]
          ports: [{name: http, containerPort: 8000}]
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
                  import http.client, sys
                  def status(port, path):
                      try:
                          connection = http.client.HTTPConnection("localhost", port, timeout=2)
                          connection.request("GET", path)
                          return connection.getresponse().status
                      except (OSError, http.client.HTTPException):
                          return None
                  sys.exit(status(8000, "/health") != 200 or status(9828, "/ready") == 503)
          resources: {limits: {nvidia.com/gpu: "2"}}
          volumeMounts: [{name: shm, mountPath: /dev/shm}]
      volumes: [{name: shm, emptyDir: {medium: Memory}}]
---
# Do not call this Service `vllm`. That would set VLLM_PORT in every pod, and vLLM would not start.
apiVersion: v1
kind: Service
metadata: {name: llm}
spec:
  selector: {app: vllm}
  ports: [{name: http, port: 8000}, {name: stallscope, port: 9828}]
