# A component: it adds stallscope to every Deployment and StatefulSet with the label stallscope/watch=true,
# whose vLLM container must be called `vllm`. Native sidecars need Kubernetes 1.29.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - path: sidecar.yaml
    target: {kind: Deployment|StatefulSet, labelSelector: stallscope/watch=true}
