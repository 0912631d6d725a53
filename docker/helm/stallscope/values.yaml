image:
  repository: ""  # required: where you pushed docker/Dockerfile's image
  tag: ""  # by default the chart's appVersion
  pullSecrets: []  # names of secrets in each pod's namespace; they are added to the pod's own
runAsUser: null  # of the init container; by default the pod's UID, or else the image's

# The token for the sidecars' private routes. By default the chart makes a random one, which `helm upgrade` keeps.
# `helm template`, and so Argo CD, would make a new one each time: give them existingSecret.
existingSecret: ""  # the name of your own secret, with the key `token`, in each namespace that has vLLM pods
token: ""
namespaces: []  # those of your vLLM pods, besides the release's own; each gets the token

# Where incidents are copied, so that they outlast their pod: s3://BUCKET/PREFIX, gs://BUCKET/PREFIX, or pvc://CLAIM for
# a ReadWriteMany claim that exists in the release's namespace and in each of `namespaces`.
bundleUrl: ""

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
