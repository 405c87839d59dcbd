{{- if .Values.serviceAccount.create -}}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ include "kvsidecar.serviceAccount" . | quote }}
  annotations: {{ toJson .Values.serviceAccount.annotations }}
{{- end }}
