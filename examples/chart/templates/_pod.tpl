{{/* What the engine's pod and the node's pod have in common. */}}
{{- define "kvsidecar.pod" -}}
{{- with include "kvsidecar.serviceAccount" . -}}
serviceAccountName: {{ quote . }}
{{ end -}}
automountServiceAccountToken: {{ .Values.serviceAccount.automount }}
# A Service named vllm or kvsidecar would otherwise set variables that those programs read.
enableServiceLinks: false
terminationGracePeriodSeconds: {{ .Values.terminationGracePeriodSeconds }}
{{- range $name := list "imagePullSecrets" "nodeSelector" "tolerations" "priorityClassName" }}
{{- with get $.Values $name }}
{{ $name }}: {{ toJson . }}
{{- end }}
{{- end }}
{{- end -}}

{{- define "kvsidecar.serviceAccount" -}}
{{- .Values.serviceAccount.name | default (and .Values.serviceAccount.create .Release.Name) | default "" -}}
{{- end -}}

{{/* A volume, from a list of its name and its source. With no source it ends with its pod. */}}
{{- define "kvsidecar.volume" -}}
{{- merge (dict "name" (first .)) (last . | default (dict "emptyDir" dict)) | toJson -}}
{{- end -}}
