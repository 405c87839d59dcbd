{{/* A size such as 1.5Gi, in KiB. */}}
{{- define "kvsidecar.kibibytes" -}}
{{- $units := dict "Ki" 1 "Mi" 1024 "Gi" 1048576 "Ti" 1073741824 -}}
{{- mulf (regexFind "^[0-9.]+" .) (get $units (regexFind "[KMGT]i" .)) | int64 -}}
{{- end -}}

{{/* In MiB: the largest pool, 1 KiB a page for its records and index, and page tables. */}}
{{- define "kvsidecar.poolMebibytes" -}}
{{- $pool := include "kvsidecar.kibibytes" (.Values.maxSize | default .Values.size) | int64 -}}
{{- if lt $pool (include "kvsidecar.kibibytes" .Values.size | int64) -}}
{{- fail (printf "size is %s, but maxSize is %s: raise that too, which replaces the pods" .Values.size .Values.maxSize) -}}
{{- end -}}
{{- $pages := div $pool (include "kvsidecar.kibibytes" .Values.pageSize) -}}
{{- div (add $pool $pages (div $pool 200) 1023) 1024 -}}
{{- end -}}

{{- define "kvsidecar.memoryLimit" -}}
{{- add (include "kvsidecar.poolMebibytes" .) (div (include "kvsidecar.kibibytes" .Values.overhead) 1024) -}}Mi
{{- end -}}

{{/* A ResourceQuota on limits refuses a pod unless each of its containers has them. */}}
{{- define "kvsidecar.cpuLimit" -}}
{{- $cpu := toString .Values.cpu -}}
{{- $cores := divf (trimSuffix "m" $cpu) (ternary 1000 1 (hasSuffix "m" $cpu)) -}}
{{- if .Values.cpuLimit -}}
{{- .Values.cpuLimit -}}
{{- else if ((.Values.engine.resources).limits).cpu -}}
{{- maxf 4 $cores -}}
{{- end -}}
{{- end -}}

{{/* The 8 MiB are for the tables at the start of the pool's control file. */}}
{{- define "kvsidecar.volumeSize" -}}
{{- $pool := ternary 0 (add (include "kvsidecar.poolMebibytes" .) 8) .Values.perNode.enabled -}}
{{- add $pool (div (include "kvsidecar.kibibytes" .Values.engine.sharedMemory) 1024) -}}Mi
{{- end -}}
