{{- if not .Values.existingSecret }}
{{- $kept := dig "data" "token" "" (lookup "v1" "Secret" .Release.Namespace "stallscope") | b64dec }}
{{- $token := .Values.token | default $kept | default (randAlphaNum 32) | toString }}
{{- range append .Values.namespaces .Release.Namespace | uniq }}
---
apiVersion: v1
kind: Secret
metadata: {name: stallscope, namespace: {{ quote . }}}
data: {token: {{ b64enc $token | quote }}}
{{- end }}
{{- end }}
