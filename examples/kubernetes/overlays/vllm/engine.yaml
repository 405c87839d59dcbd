apiVersion: apps/v1
kind: Deployment
metadata:
  name: engine
spec:
  template:
    spec:
      containers:
        - name: engine
          image: kvsidecar-vllm
          command: [vllm, serve]
          args:
            - $(MODEL)
            - --port=8000
            - >-
              --kv-transfer-config={"kv_connector": "KVSidecarConnector",
              "kv_connector_module_path": "kvsidecar.engines.vllm", "kv_role": "kv_both"}
