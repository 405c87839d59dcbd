{{- if and .Values.perNode.enabled .Values.perNode.install -}}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ .Release.Name }}-kvsidecar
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
    spec:
      {{- include "kvsidecar.pod" . | nindent 6 }}
      # The kubelet makes the folder for root. The engines reach the files in it through their group.
      securityContext:
        runAsUser: 0
        runAsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      containers:
        - volumeMounts:
            - {name: node, mountPath: /run/kvsidecar}
          {{- include "kvsidecar.container" . | nindent 10 }}
      volumes:
        - name: node
          hostPath: {path: {{ quote .Values.perNode.hostPath }}, type: DirectoryOrCreate}
{{- end }}
