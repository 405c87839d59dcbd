# Adds a sidecar to each pod of a LeaderWorkerSet that you already have. See docs/kubernetes.md.
#   kubectl apply --server-side --force-conflicts --field-manager=kvsidecar --filename leader-worker-set.yaml
apiVersion: leaderworkerset.x-k8s.io/v1
kind: LeaderWorkerSet
metadata:
  name: vllm # The name of yours.
spec:
  leaderWorkerTemplate:
    leaderTemplate:
      metadata: &metadata
        labels: {kvsidecar: sidecar}
      spec:
        securityContext: &group {supplementalGroups: [65532]}
        initContainers: &initContainers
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
          # It has no liveness probe, since by default the restart of any container replaces the whole group.
          - name: kvsidecar
            image: kvsidecar
            imagePullPolicy: IfNotPresent
            restartPolicy: Always
            env: [{name: KVSIDECAR_SIZE, value: 16Gi}]
            ports: [{name: kvsidecar, containerPort: 9470}]
            startupProbe: {httpGet: {path: /healthz, port: kvsidecar}, periodSeconds: 1, timeoutSeconds: 5, failureThreshold: 300}
            resources: {limits: {cpu: "2", memory: 17Gi}}
            securityContext: *restricted
            volumeMounts: [{name: kvsidecar-memory, mountPath: /dev/shm}]
        containers:
          - name: vllm-leader # The name of your leader's container.
            env: &env [{name: PYTHONPATH, value: /opt/kvsidecar}]
            volumeMounts: &volumeMounts
              - {name: kvsidecar-shim, mountPath: /opt/kvsidecar}
              - {name: kvsidecar-memory, mountPath: /dev/shm}
        volumes: &volumes
          - {name: kvsidecar-shim, emptyDir: {}}
          # It holds the pool, and what the engine itself keeps in /dev/shm.
          - {name: kvsidecar-memory, emptyDir: {medium: Memory, sizeLimit: 32Gi}}
    workerTemplate:
      metadata: *metadata
      spec:
        securityContext: *group
        initContainers: *initContainers
        containers:
          - name: vllm-worker # The name of your workers' container.
            env: *env
            volumeMounts: *volumeMounts
        volumes: *volumes
