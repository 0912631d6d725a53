image:
  repository: stallscope  # where you pushed docker/Dockerfile's image
  tag: ""  # by default the chart's appVersion
runAsUser: 65532  # of the init container

token: ""  # by default a random one, which upgrades keep
namespaces: []  # those of your vLLM pods, besides the release's own; each gets the token

# Variables for each labelled pod, unless it sets them itself. Give secrets, such as a webhook's address, in the pod.
env: {}

runbookUrl: ""  # the address of your copy of docs/runbook.md

injection:
  enabled: true  # where the cluster has MutatingAdmissionPolicy
monitoring:
  enabled: true  # where the Prometheus Operator's CRDs exist
  interval: 5s
  labels: {}  # by which your Prometheus selects, such as release: kube-prometheus-stack
dashboards:
  enabled: true
  labels: {grafana_dashboard: "1"}
