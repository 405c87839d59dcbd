{{- if and .Values.perNode.enabled .Values.perNode.install -}}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ .Release.Name }}-kvsidecar
  annotations: {{ toJson .Values.annotations }}
spec:
  selector:
    matchLabels:
      app.kubernetes.io/instance: {{ quote .Release.Name }}
      app.kubernetes.io/name: kvsidecar
  template:
    metadata:
      labels:
        app.kubernetes.io/instance: {{ quote .Release.Name }}
        app.kubernetes.io/name: kvsidecar
        kvsidecar: sidecar
        {{- with .Values.podLabels }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      annotations: {{ toJson .Values.podAnnotations }}
    spec:
      {{- include "kvsidecar.pod" . | nindent 6 }}
      {{- with (.Values.affinity).nodeAffinity }}
      affinity: {nodeAffinity: {{ toJson . }}}
      {{- end }}
      # The kubelet makes the folder for root. The engines reach the files in it through their group.
      securityContext:
        runAsUser: 0
        runAsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      containers:
        - {{ include "kvsidecar.container" . | indent 10 | trim }}
      volumes:
        - name: node
          hostPath: {path: {{ quote .Values.perNode.hostPath }}, type: DirectoryOrCreate}
        {{- include "kvsidecar.volumes" . | nindent 8 }}
{{- end }}
