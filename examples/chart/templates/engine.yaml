{{- $engine := .Values.engine -}}
{{- $host := ternary "::" "0.0.0.0" .Values.ipv6 -}}
{{- if and (eq $engine.kind "sglang") (hasPrefix "vllm/" $engine.image) -}}
{{- fail "engine.kind is sglang, but engine.image is vLLM's: set it too" -}}
{{- end -}}
{{- $context := deepCopy (.Values.podSecurityContext | default dict) -}}
{{- if .Values.perNode.enabled -}}
{{- /* The node's sidecar lets engines in through its group. */ -}}
{{- $_ := set $context "supplementalGroups" (append ($context.supplementalGroups | default list) 65532) -}}
{{- end -}}
{{- $inPlace := dict "type" "RollingUpdate" "rollingUpdate" (dict "maxSurge" 0 "maxUnavailable" 1) -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ .Release.Name }}
  annotations: {{ toJson .Values.annotations }}
spec:
  replicas: {{ $engine.replicas }}
  strategy: {{ .Values.strategy | default $inPlace | toJson }}
  selector:
    matchLabels:
      app.kubernetes.io/instance: {{ quote .Release.Name }}
      app.kubernetes.io/name: engine
  template:
    metadata:
      labels:
        app.kubernetes.io/instance: {{ quote .Release.Name }}
        app.kubernetes.io/name: engine
        {{- if not .Values.perNode.enabled }}
        kvsidecar: sidecar
        {{- end }}
        {{- with merge dict ($engine.labels | default dict) (.Values.podLabels | default dict) }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      annotations: {{ merge dict (.Values.podAnnotations | default dict) (dict "kubectl.kubernetes.io/default-container" "engine") | toJson }}
    spec:
      {{- include "kvsidecar.pod" . | nindent 6 }}
      {{- range $name := list "runtimeClassName" "schedulerName" "affinity" "topologySpreadConstraints" }}
      {{- with get $.Values $name }}
      {{ $name }}: {{ toJson . }}
      {{- end }}
      {{- end }}
      securityContext: {{ toJson $context }}
      initContainers:
        # It gives the engine's unchanged image the Python package.
        - name: shim
          image: {{ quote .Values.image }}
          imagePullPolicy: {{ .Values.imagePullPolicy }}
          command: [cp, -R, --remove-destination, /opt/kvsidecar/., /shim]
          resources:
            requests: {cpu: 500m, memory: 128Mi}
            limits: {cpu: 500m, memory: 128Mi}
          securityContext: {{ toJson .Values.securityContext }}
          volumeMounts:
            - {name: shim, mountPath: /shim}
        {{- if not .Values.perNode.enabled }}
        # A native sidecar: it starts before the engine, stops after it, and restarts alone.
        - restartPolicy: Always
          {{- include "kvsidecar.container" . | nindent 10 }}
        {{- end }}
      containers:
        - name: engine
          image: {{ quote $engine.image }}
          imagePullPolicy: {{ .Values.imagePullPolicy }}
          {{- if $engine.command }}
          command: {{ toJson $engine.command }}
          {{- else if eq $engine.kind "vllm" }}
          command: [vllm, serve]
          {{- else if eq $engine.kind "sglang" }}
          command: [python3, -m, sglang.launch_server]
          {{- end }}
          args:
            {{- if eq $engine.kind "vllm" }}
            - $(MODEL)
            - "--host={{ $host }}"
            - --port=8000
            - --enable-prompt-tokens-details
            - >-
              --kv-transfer-config={"kv_connector": "KVSidecarConnector",
              "kv_connector_module_path": "kvsidecar.engines.vllm", "kv_role": "{{ $engine.role }}",
              "kv_connector_extra_config": {{ $engine.connector | default dict | toJson }}}
            {{- else if eq $engine.kind "sglang" }}
            - --model-path=$(MODEL)
            - "--host={{ $host }}"
            - --port=8000
            - --page-size=64
            - --enable-unified-cache-external-linker
            - --unified-cache-external-linker-backend=dynamic
            {{- $linker := dict "linker" "KVSidecarLinker" "linker_module_path" "kvsidecar.engines.sglang" }}
            - >-
              --unified-cache-external-linker-config={{ set $linker "linker_extra_config" ($engine.connector | default dict) | toJson }}
            {{- end }}
            {{- range $engine.args }}
            - {{ toJson . }}
            {{- end }}
          env:
            - {name: MODEL, value: {{ toJson $engine.model }}}
            - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
            - {name: PYTHONPATH, value: /opt/kvsidecar}
            # The engines' images have no home or name for this user.
            - {name: HOME, value: /home/engine}
            - {name: USER, value: engine}
            {{- if .Values.perNode.enabled }}
            - {name: KVSIDECAR_SOCKET, value: /run/kvsidecar/socket}
            {{- end }}
            {{- range $engine.env }}
            - {{ toJson . }}
            {{- end }}
          {{- with $engine.secrets }}
          envFrom:
            {{- range . }}
            - secretRef: {name: {{ quote . }}}
            {{- end }}
          {{- end }}
          ports:
            - {name: http, containerPort: 8000}
          readinessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 5
          resources: {{ toJson $engine.resources }}
          securityContext: {{ toJson $engine.securityContext }}
          volumeMounts:
            - {name: memory, mountPath: /dev/shm}
            - {name: shim, mountPath: /opt/kvsidecar, readOnly: true}
            - {name: home, mountPath: /home/engine}
            {{- if .Values.perNode.enabled }}
            - {name: node, mountPath: /run/kvsidecar}
            {{- end }}
            {{- range $engine.volumeMounts }}
            - {{ toJson . }}
            {{- end }}
      volumes:
        - name: memory
          emptyDir: {medium: Memory, sizeLimit: {{ include "kvsidecar.volumeSize" . }}}
        - {name: shim, emptyDir: {}}
        - {{ include "kvsidecar.volume" (list "home" $engine.home) }}
        {{- if .Values.perNode.enabled }}
        - name: node
          hostPath: {path: {{ quote .Values.perNode.hostPath }}, type: DirectoryOrCreate}
        {{- else }}
        {{- include "kvsidecar.volumes" . | nindent 8 }}
        {{- end }}
        {{- range $engine.volumes }}
        - {{ toJson . }}
        {{- end }}
