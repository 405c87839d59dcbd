apiVersion: apps/v1
kind: Deployment
metadata:
  name: engine
spec:
  template:
    spec:
      initContainers:
        - {name: kvsidecar, $patch: delete}
      containers:
        - name: engine
          env:
            - {name: KVSIDECAR_SOCKET, value: /run/kvsidecar/socket}
          volumeMounts:
            - {name: kvsidecar, mountPath: /run/kvsidecar}
      volumes:
        - name: kvsidecar
          hostPath: {path: /dev/shm/kvsidecar-node, type: DirectoryOrCreate}
