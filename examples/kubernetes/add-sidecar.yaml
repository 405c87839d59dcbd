# Adds the sidecar to a Deployment that you already have. See docs/kubernetes.md.
#   kubectl patch deployment NAME --patch-file add-sidecar.yaml
spec:
  template:
    metadata:
      labels: {kvsidecar: sidecar}
    spec:
      # The engine opens the socket and the pool through the sidecar's group. An fsGroup would also change the weights' files.
      securityContext: {supplementalGroups: [65532]}
      # With limits and no requests, the requests equal the limits. So a Guaranteed pod stays Guaranteed.
      initContainers:
        - name: kvsidecar-shim
          image: kvsidecar
          imagePullPolicy: IfNotPresent
          command: [cp, -R, --remove-destination, /opt/kvsidecar/., /shim]
          resources: {limits: {cpu: 500m, memory: 128Mi}}
          securityContext: &restricted
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            runAsNonRoot: true
            runAsUser: 65532 # Delete this line on OpenShift.
            runAsGroup: 65532
            seccompProfile: {type: RuntimeDefault}
          volumeMounts: [{name: kvsidecar-shim, mountPath: /shim}]
        - name: kvsidecar
          image: kvsidecar
          imagePullPolicy: IfNotPresent
          restartPolicy: Always
          env: [{name: KVSIDECAR_SIZE, value: 16Gi}]
          ports: [{name: kvsidecar, containerPort: 9470}]
          startupProbe: {httpGet: {path: /healthz, port: kvsidecar}, periodSeconds: 1, timeoutSeconds: 5, failureThreshold: 300}
          livenessProbe: {httpGet: {path: /healthz, port: kvsidecar}, periodSeconds: 10, timeoutSeconds: 5}
          resources: {limits: {cpu: "2", memory: 17Gi}}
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
