{{- if and .Values.monitoring.enabled (.Capabilities.APIVersions.Has "monitoring.coreos.com/v1/PodMonitor") }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ .Release.Name }}
  labels: {{ toJson .Values.monitoring.labels }}
spec:
  namespaceSelector: {any: true}
  selector:
    matchLabels: {stallscope/watch: "true"}
  podMetricsEndpoints:
    # No port is declared, since with hostNetwork it would become a hostPort. A pod's targets become equal, and so one.
    - interval: {{ .Values.monitoring.interval }}
      relabelings:
        - {sourceLabels: [__meta_kubernetes_pod_ip], targetLabel: __address__, regex: "([^:]+)", replacement: "$1:9828"}
        - {sourceLabels: [__meta_kubernetes_pod_ip], targetLabel: __address__, regex: "(.*:.*)", replacement: "[$1]:9828"}
        - {sourceLabels: [__meta_kubernetes_pod_node_name], targetLabel: node}
        - {targetLabel: job, replacement: stallscope}
        - {action: labeldrop, regex: container|endpoint}
{{- end }}
{{- if and .Values.monitoring.enabled (.Capabilities.APIVersions.Has "monitoring.coreos.com/v1/PrometheusRule") }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ .Release.Name }}
  labels: {{ toJson .Values.monitoring.labels }}
{{- $rules := .Files.Get "files/alerts.yaml" }}
{{- with .Values.runbookUrl }}
{{- $rules = replace `"docs/runbook.md"` (quote . | replace "'" "%27") $rules }}
{{- end }}
spec: {{ fromYaml $rules | toJson }}
{{- end }}
