{{- define "kvsidecar.confined" -}}
allowPrivilegeEscalation: false
capabilities: {drop: [ALL]}
{{- end -}}

{{/* What the engine's pod and the node's pod have in common. */}}
{{- define "kvsidecar.pod" -}}
automountServiceAccountToken: false
# A Service named vllm or kvsidecar would otherwise set variables that those programs read.
enableServiceLinks: false
terminationGracePeriodSeconds: {{ .Values.terminationGracePeriodSeconds }}
imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
nodeSelector: {{ toJson .Values.nodeSelector }}
tolerations: {{ toJson .Values.tolerations }}
{{- end -}}

{{/* The sidecar's container, less its volume. */}}
{{- define "kvsidecar.container" -}}
name: kvsidecar
image: {{ quote .Values.image }}
imagePullPolicy: {{ .Values.imagePullPolicy }}
args: [serve]
env:
  - {name: KVSIDECAR_SIZE, value: {{ quote .Values.size }}}
  - {name: KVSIDECAR_PAGE_SIZE, value: {{ quote .Values.pageSize }}}
  - {name: KVSIDECAR_HTTP, value: "[::]:9470"}
  - {name: KVSIDECAR_LOG_FORMAT, value: json}
  {{- with .Values.tiers }}
  - {name: KVSIDECAR_TIER, value: {{ join "\n" . | quote }}}
  {{- end }}
  {{- range $name, $value := .Values.settings }}
  - {name: KVSIDECAR_{{ upper $name | replace "-" "_" }}, value: {{ join "\n" $value | quote }}}
  {{- end }}
  {{- if .Values.perNode.enabled }}
  - {name: KVSIDECAR_SOCKET, value: /run/kvsidecar/socket}
  - {name: KVSIDECAR_POOL, value: /run/kvsidecar/pool}
  {{- end }}
{{- with .Values.secrets }}
envFrom:
  {{- range . }}
  - secretRef: {name: {{ quote . }}}
  {{- end }}
{{- end }}
ports:
  - {name: kvsidecar, containerPort: 9470}
# There is no readiness probe, since a sick cache must not take the engine out of service.
startupProbe:
  httpGet: {path: /healthz, port: kvsidecar}
  periodSeconds: 1
  timeoutSeconds: 5
  failureThreshold: 300
livenessProbe:
  httpGet: {path: /healthz, port: kvsidecar}
  periodSeconds: 10
  timeoutSeconds: 5
# The sidecar touches the pool's pages first, so they are charged to it.
resources:
  requests: {cpu: {{ quote .Values.cpu }}, memory: {{ include "kvsidecar.memoryLimit" . }}}
  limits: {memory: {{ include "kvsidecar.memoryLimit" . }}}
securityContext:
  {{- include "kvsidecar.confined" . | nindent 2 }}
  readOnlyRootFilesystem: true
{{- end -}}
