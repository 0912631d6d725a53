# A component: it adds stallscope to every Deployment, StatefulSet and LeaderWorkerSet with the label
# stallscope/watch=true. vLLM's container must have `vllm` in its name. A LeaderWorkerSet that has a leaderTemplate
# also needs stallscope/watch-leader=true.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources: [parts.yaml]
replacements: [{path: replacements.yaml}]
