{{- if .Values.dashboards.enabled }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name }}-dashboards
  labels: {{ toJson .Values.dashboards.labels }}
data:
  {{- range list "fleet.json" "deployment.json" }}
  stallscope-{{ . }}: {{ $.Files.Get (print "files/" .) | toJson }}
  {{- end }}
{{- end }}
