# Values for the chart of vLLM's production stack. It cannot add a container to the engine's pod, so its engines use
# one sidecar for each node. Install those first. See docs/kubernetes.md.
#   helm install cache examples/chart --set image=REGISTRY/kvsidecar:TAG --set perNode.enabled=true --set engine.replicas=0
servingEngineSpec:
  securityContext: {supplementalGroups: [65532]}
  modelSpec:
    - name: llm
      repository: vllm/vllm-openai
      tag: v0.36.0
      modelURL: HuggingFaceTB/SmolLM2-135M-Instruct
      replicaCount: 1
      requestCPU: 4
      requestMemory: 16Gi
      requestGPU: 1
      vllmConfig:
        enablePrefixCaching: true
        extraArgs:
          - >-
            --kv-transfer-config={"kv_connector": "KVSidecarConnector",
            "kv_connector_module_path": "kvsidecar.engines.vllm", "kv_role": "kv_both"}
      initContainer:
        name: kvsidecar-shim
        image: kvsidecar
        command: [cp, -R, --remove-destination, /opt/kvsidecar/., /shim]
        resources: {limits: {cpu: 500m, memory: 128Mi}}
        extraVolumeMounts: [{name: kvsidecar-shim, mountPath: /shim}]
      env:
        - {name: PYTHONPATH, value: /opt/kvsidecar}
        - {name: KVSIDECAR_SOCKET, value: /run/kvsidecar/socket}
      extraVolumeMounts:
        - {name: kvsidecar-shim, mountPath: /opt/kvsidecar}
        - {name: kvsidecar-node, mountPath: /run/kvsidecar}
      extraVolumes:
        - {name: kvsidecar-shim, emptyDir: {}}
        - {name: kvsidecar-node, hostPath: {path: /dev/shm/kvsidecar-node, type: DirectoryOrCreate}}
