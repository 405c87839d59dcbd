{{- /* The rules of alerts.yaml, for this release's sidecars alone. */ -}}
{{- $rule := .Values.prometheusRule -}}
{{- if and $rule.enabled (or (not .Values.perNode.enabled) .Values.perNode.install) -}}
{{- if not (or $rule.job .Values.podMonitor.enabled) -}}
{{- fail "the alerts have nothing to watch: set podMonitor.enabled, or name your own job in prometheusRule.job" -}}
{{- end -}}
{{- /* The Prometheus Operator names a PodMonitor's job so. */ -}}
{{- $job := $rule.job | default (print .Release.Namespace "/" .Release.Name) -}}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ .Release.Name }}
  labels: {{ toJson $rule.labels }}
spec:
  {{- .Files.Get "alerts.yaml" | replace "job=\"kvsidecar\"" (printf "job=%q" $job) | fromYaml | toYaml | nindent 2 }}
{{- end }}
