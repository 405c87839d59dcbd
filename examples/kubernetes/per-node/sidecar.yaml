apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: kvsidecar
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: kvsidecar
  template:
    metadata:
      labels:
        app.kubernetes.io/name: kvsidecar
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      nodeSelector: {nvidia.com/gpu.present: "true"}
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists}
      # The kubelet makes the folder for root. The engines reach the files in it through their group.
      securityContext:
        runAsUser: 0
        runAsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: kvsidecar
          image: kvsidecar
          imagePullPolicy: IfNotPresent
          args: [serve]
          env:
            - {name: KVSIDECAR_SOCKET, value: /run/kvsidecar/socket}
            - {name: KVSIDECAR_POOL, value: /run/kvsidecar/pool}
            - {name: KVSIDECAR_SIZE, value: 128Gi}
            - {name: KVSIDECAR_HTTP, value: "0.0.0.0:9470"}
            - {name: KVSIDECAR_LOG_FORMAT, value: json}
          ports:
            - {name: kvsidecar, containerPort: 9470}
          startupProbe:
            httpGet: {path: /healthz, port: kvsidecar}
            periodSeconds: 1
            failureThreshold: 120
          resources:
            requests: {cpu: "1", memory: 130Gi}
            limits: {memory: 130Gi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            readOnlyRootFilesystem: true
          volumeMounts:
            - {name: kvsidecar, mountPath: /run/kvsidecar}
      volumes:
        - name: kvsidecar
          hostPath: {path: /dev/shm/kvsidecar-node, type: DirectoryOrCreate}
