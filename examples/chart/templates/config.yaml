{{- /* The sidecar's config file, which it reloads when the kubelet brings a change. */ -}}
{{- if or (not .Values.perNode.enabled) .Values.perNode.install -}}
{{- $tiers := .Values.tiers | default list -}}
{{- with .Values.disk.size -}}
{{- $url := print "file:///var/cache/kvsidecar/tier?size=" (nospace .) -}}
{{- range $name, $value := $.Values.disk.options -}}
{{- $url = print $url "&" $name "=" $value -}}
{{- end -}}
{{- $tiers = prepend $tiers $url -}}
{{- end -}}

{{- $settings := mergeOverwrite (dict "log-format" "json" "tier" $tiers) (.Values.settings | default dict) -}}
{{- if .Values.maxSize -}}
{{- $_ := set $settings "size" .Values.size -}}
{{- end -}}
{{- $file := "" -}}
{{- range $name, $value := $settings -}}
{{- $file = print $file $name " = " (toRawJson $value) "\n" -}}
{{- end -}}

{{- /* A URL may have a password, in an option's own URL too, or S3's keys. */ -}}
{{- $hasCredentials := regexMatch "(?i)@|%40|access.?key|session.?token" (join " " $tiers) -}}
apiVersion: v1
kind: {{ ternary "Secret" "ConfigMap" $hasCredentials }}
metadata:
  name: {{ .Release.Name }}-kvsidecar
data:
  {{- if $hasCredentials }}
  config.toml: {{ b64enc $file }}
  {{- else }}
  config.toml: |
    {{- trim $file | nindent 4 }}
  {{- end }}
{{- end }}
