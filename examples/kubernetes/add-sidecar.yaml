# Adds the sidecar to a Deployment that you already have. See docs/kubernetes.md.
#   kubectl patch deployment NAME --patch-file add-sidecar.yaml
spec:
  template:
    metadata:
      labels: {kvsidecar: sidecar}
    spec:
      # This adds the sidecar's group to the engine, which opens the socket and the pool through it.
      securityContext: {fsGroup: 65532}
      initContainers:
        - name: kvsidecar-shim
          image: kvsidecar
          imagePullPolicy: IfNotPresent
          command: [cp, -R, --remove-destination, /opt/kvsidecar/., /shim]
          securityContext: &restricted
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            runAsNonRoot: true
            runAsUser: 65532
            runAsGroup: 65532
            seccompProfile: {type: RuntimeDefault}
          volumeMounts: [{name: kvsidecar-shim, mountPath: /shim}]
        - name: kvsidecar
          image: kvsidecar
          imagePullPolicy: IfNotPresent
          restartPolicy: Always
          env: [{name: KVSIDECAR_SIZE, value: 16Gi}]
          resources: {limits: {memory: 17Gi}}
          securityContext: *restricted
          volumeMounts: [{name: kvsidecar-memory, mountPath: /dev/shm}]
      containers:
        - name: vllm # The name of your engine's container.
          env: [{name: PYTHONPATH, value: /opt/kvsidecar}]
          volumeMounts:
            - {name: kvsidecar-shim, mountPath: /opt/kvsidecar}
            - {name: kvsidecar-memory, mountPath: /dev/shm}
      volumes:
        - {name: kvsidecar-shim, emptyDir: {}}
        # It holds the pool, and what the engine itself keeps in /dev/shm.
        - {name: kvsidecar-memory, emptyDir: {medium: Memory, sizeLimit: 20Gi}}
