apiVersion: apps/v1
kind: Deployment
metadata:
  name: engine
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: engine
  template:
    metadata:
      labels:
        app.kubernetes.io/name: engine
    spec:
      automountServiceAccountToken: false
      # A Service named vllm would otherwise set VLLM_PORT, which vLLM reads.
      enableServiceLinks: false
      # The engine stops first. Then the sidecar's queued writes to tiers may take 20 s.
      terminationGracePeriodSeconds: 60
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        fsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      initContainers:
        - name: kvsidecar
          image: kvsidecar
          imagePullPolicy: IfNotPresent
          # A native sidecar: it starts before the engine, stops after it, and restarts alone.
          restartPolicy: Always
          args: [serve]
          env:
            - {name: KVSIDECAR_SIZE, value: 16Gi}
            - {name: KVSIDECAR_HTTP, value: "0.0.0.0:9470"}
            - {name: KVSIDECAR_LOG_FORMAT, value: json}
          ports:
            - {name: kvsidecar, containerPort: 9470}
          # There is no readiness probe, since a sick cache must not take the engine out of service.
          startupProbe:
            httpGet: {path: /healthz, port: kvsidecar}
            periodSeconds: 1
            failureThreshold: 120
          # The sidecar touches the pool's pages first, so they are charged to it.
          resources:
            requests: {cpu: 500m, memory: 17Gi}
            limits: {memory: 17Gi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            readOnlyRootFilesystem: true
          volumeMounts:
            - {name: memory, mountPath: /dev/shm}
      containers:
        - name: engine
          image: engine
          imagePullPolicy: IfNotPresent
          env:
            - {name: MODEL, value: HuggingFaceTB/SmolLM2-135M-Instruct}
            # The engines' images have no home or name for this user.
            - {name: HOME, value: /home/engine}
            - {name: USER, value: engine}
          ports:
            - {name: http, containerPort: 8000}
          readinessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 5
          resources:
            requests: {cpu: "4", memory: 16Gi}
            limits: {nvidia.com/gpu: 1}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: memory, mountPath: /dev/shm}
            - {name: home, mountPath: /home/engine}
      volumes:
        # The pool, and what the engine itself keeps in /dev/shm.
        - name: memory
          emptyDir: {medium: Memory, sizeLimit: 20Gi}
        - name: home
          emptyDir: {}
