image:
  repository: ""  # required: where you pushed docker/Dockerfile's image
  tag: ""  # by default the chart's appVersion
  pullSecrets: []  # names of secrets in each pod's namespace; they are added to the pod's own
runAsUser: null  # the init container's UID; by default the pod's, or else the image's

# The token for the sidecars' private routes. By default the chart makes a random one, which `helm upgrade` keeps.
# `helm template`, and so Argo CD, would make a new one each time: give them existingSecret.
existingSecret: ""  # the name of your own secret, with the key `token`, in each namespace that has vLLM pods
token: ""
namespaces: []  # other namespaces that have vLLM pods; each gets a copy of the token

# Where incidents are copied, so that they outlast their pod: s3://BUCKET/PREFIX, gs://BUCKET/PREFIX, or pvc://CLAIM for
# a ReadWriteMany claim. vLLM's user must be able to write to the claim, and it must exist in the release's namespace
# and in each of `namespaces`.
bundleUrl: ""

# Settings for each labelled pod; see docs/reference.md#settings. A pod's own variables take precedence. Set secrets,
# such as a webhook's address, in the pod itself.
env: {}

runbookUrl: ""  # the address of your copy of docs/runbook.md

injection:
  enabled: true  # adds stallscope to labelled pods, if the cluster has MutatingAdmissionPolicy
monitoring:
  enabled: true  # adds a PodMonitor and the alerts, if the Prometheus Operator's CRDs exist
  interval: 5s
  labels: {}  # the labels that your Prometheus selects, such as release: kube-prometheus-stack
dashboards:
  enabled: true
  labels: {grafana_dashboard: "1"}
