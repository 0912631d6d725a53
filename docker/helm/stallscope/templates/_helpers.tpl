{{- define "stallscope.policyVersion" -}}
{{- range list "v1beta1" "v1" }}
{{- if $.Capabilities.APIVersions.Has (printf "admissionregistration.k8s.io/%s/MutatingAdmissionPolicy" .) }}{{ . }} {{ end }}
{{- end }}
{{- end }}

{{- define "stallscope.image" -}}
{{- $problem := "Set image.repository to where you pushed stallscope's image (docs/deployment.md shows how), or set injection.enabled=false." }}
{{- required $problem .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}
{{- end }}

{{- define "stallscope.secret" -}}
{{- .Values.existingSecret | default "stallscope" }}
{{- end }}

{{/* The name of the claim in bundleUrl, if it has one. Where Helm sees the cluster, it refuses a claim that pods could wait for. */}}
{{- define "stallscope.claim" -}}
{{- $url := .Values.bundleUrl | default "" }}
{{- if not (regexMatch "^$|^pvc://[a-z0-9.-]+$|^(s3|gs)://." $url) }}
{{- fail "Set bundleUrl to pvc://CLAIM, s3://BUCKET/PREFIX or gs://BUCKET/PREFIX." }}
{{- end }}
{{- if hasPrefix "pvc://" $url }}
{{- $name := trimPrefix "pvc://" $url }}
{{- range $namespace := append .Values.namespaces .Release.Namespace }}
{{- $modes := dig "spec" "accessModes" list (lookup "v1" "PersistentVolumeClaim" $namespace $name) }}
{{- if and (lookup "v1" "Namespace" "" $namespace) (not (has "ReadWriteMany" $modes)) }}
{{- fail (printf "bundleUrl needs a ReadWriteMany claim called %s in the namespace %s. Create it first, or vLLM's pods could not start." $name $namespace) }}
{{- end }}
{{- end }}
{{- $name }}
{{- end }}
{{- end }}
