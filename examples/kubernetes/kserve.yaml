# Adds the sidecar to an InferenceService on KServe's vLLM runtime. See docs/kubernetes.md.
#   kubectl patch inferenceservice NAME --type=merge --patch-file kserve.yaml
spec:
  predictor:
    labels: {kvsidecar: sidecar}
    securityContext: {supplementalGroups: [65532]}
    initContainers:
      - name: kvsidecar
        image: kvsidecar
        imagePullPolicy: IfNotPresent
        restartPolicy: Always
        env: [{name: KVSIDECAR_SIZE, value: 16Gi}]
        ports: [{name: kvsidecar, containerPort: 9470}]
        startupProbe: {httpGet: {path: /healthz, port: kvsidecar}, periodSeconds: 1, timeoutSeconds: 5, failureThreshold: 300}
        livenessProbe: {httpGet: {path: /healthz, port: kvsidecar}, periodSeconds: 10, timeoutSeconds: 5}
        resources: {limits: {cpu: "2", memory: 17Gi}}
        securityContext:
          allowPrivilegeEscalation: false
          capabilities: {drop: [ALL]}
          runAsNonRoot: true
          runAsUser: 65532 # Delete this line on OpenShift.
          runAsGroup: 65532
          seccompProfile: {type: RuntimeDefault}
        # The runtime has this volume, and mounts it in the engine.
        volumeMounts: [{name: devshm, mountPath: /dev/shm}]
    model:
      # KServe refuses PYTHONPATH in a spec, so this is the Dockerfile's target `engine`, which has the package built in.
      image: kvsidecar-engine
      # This list replaces yours, so add your own arguments to it.
      args:
        - >-
          --kv-transfer-config={"kv_connector": "KVSidecarConnector",
          "kv_connector_module_path": "kvsidecar.engines.vllm", "kv_role": "kv_both"}
