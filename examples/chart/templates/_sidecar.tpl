{{/* The sidecar's container. What it can take while it runs is in config.yaml instead. */}}
{{- define "kvsidecar.container" -}}
name: kvsidecar
image: {{ quote .Values.image }}
imagePullPolicy: {{ .Values.imagePullPolicy }}
args: [serve]
env:
  - {name: KVSIDECAR_CONFIG, value: /etc/kvsidecar/config.toml}
  {{- /* Here it cannot reach the old pods of a rollout, which may have no room for it. */}}
  {{- if not .Values.maxSize }}
  - {name: KVSIDECAR_SIZE, value: {{ quote .Values.size }}}
  {{- end }}
  - {name: KVSIDECAR_PAGE_SIZE, value: {{ quote .Values.pageSize }}}
  - {name: KVSIDECAR_HTTP, value: "[::]:9470"}
  {{- if .Values.perNode.enabled }}
  - {name: KVSIDECAR_SOCKET, value: /run/kvsidecar/socket}
  - {name: KVSIDECAR_POOL, value: /run/kvsidecar/pool}
  {{- end }}
  {{- range .Values.env }}
  - {{ toJson . }}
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
  limits:
    memory: {{ include "kvsidecar.memoryLimit" . }}
    {{- with include "kvsidecar.cpuLimit" . }}
    cpu: {{ quote . }}
    {{- end }}
securityContext: {{ toJson .Values.securityContext }}
volumeMounts:
  {{- if .Values.perNode.enabled }}
  - {name: node, mountPath: /run/kvsidecar}
  {{- else }}
  - {name: memory, mountPath: /dev/shm}
  {{- end }}
  - {name: kvsidecar-config, mountPath: /etc/kvsidecar, readOnly: true}
  - {name: kvsidecar-disk, mountPath: /var/cache/kvsidecar}
  {{- range .Values.volumeMounts }}
  - {{ toJson . }}
  {{- end }}
{{- end -}}

{{/* The volumes that only the sidecar mounts. They are there even if unused, so that using them replaces no pod. */}}
{{- define "kvsidecar.volumes" -}}
# The kubelet updates one volume at once, so the settings never arrive before a file that they name.
- name: kvsidecar-config
  projected:
    sources:
      - secret: {name: {{ .Values.filesSecret | default (print .Release.Name "-kvsidecar-files") | quote }}, optional: true}
      - configMap: {name: {{ .Release.Name }}-kvsidecar, optional: true}
      - secret: {name: {{ .Release.Name }}-kvsidecar, optional: true}
- {{ include "kvsidecar.volume" (list "kvsidecar-disk" .Values.disk.volume) }}
{{- range .Values.volumes }}
- {{ toJson . }}
{{- end }}
{{- end -}}
