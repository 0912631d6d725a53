# This component adds stallscope to every Deployment, StatefulSet and LeaderWorkerSet with the label
# stallscope/watch=true. vLLM's container must have `vllm` in its name. A LeaderWorkerSet that has a leaderTemplate
# also needs stallscope/watch-leader=true.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources: [parts.yaml]
replacements: [{path: replacements.yaml}]
# The pods get the label too, since the chart's PodMonitor selects by it.
patches:
  - target: {group: apps, labelSelector: stallscope/watch=true}
    patch: |
      {kind: any, metadata: {name: any}, spec: {template: {metadata: {labels: {stallscope/watch: "true"}}}}}
  - target: {kind: LeaderWorkerSet, labelSelector: stallscope/watch=true}
    patch: |
      {kind: any, metadata: {name: any}, spec: {leaderWorkerTemplate: {workerTemplate: {metadata: {labels: {stallscope/watch: "true"}}}}}}
  - target: {kind: LeaderWorkerSet, labelSelector: stallscope/watch-leader=true}
    patch: |
      {kind: any, metadata: {name: any}, spec: {leaderWorkerTemplate: {leaderTemplate: {metadata: {labels: {stallscope/watch: "true"}}}}}}
