apiVersion: apps/v1
kind: Deployment
metadata:
  name: engine
spec:
  template:
    spec:
      containers:
        - name: engine
          image: kvsidecar-sglang
          command: [python3, -m, sglang.launch_server]
          args:
            - --model-path=$(MODEL)
            - --host=0.0.0.0
            - --port=8000
            - --page-size=64
            - --enable-unified-cache-external-linker
            - --unified-cache-external-linker-backend=dynamic
            - >-
              --unified-cache-external-linker-config={"linker": "KVSidecarLinker",
              "linker_module_path": "kvsidecar.engines.sglang"}
