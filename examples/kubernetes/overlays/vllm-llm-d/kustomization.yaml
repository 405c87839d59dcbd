# vLLM with its KV events on, where llm-d's scheduler looks for them.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../vllm]
labels:
  - pairs: {llm-d.ai/inference-serving: "true"}
    includeTemplates: true
patches:
  - target: {kind: Deployment, name: engine}
    patch: |
      - op: add
        path: /spec/template/spec/containers/0/env/-
        value: {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
      - op: add
        path: /spec/template/spec/containers/0/ports/-
        value: {name: kv-events, containerPort: 5557}
      - op: add
        path: /spec/template/spec/containers/0/args/-
        value: >-
          --kv-events-config={"enable_kv_cache_events": true, "publisher": "zmq",
          "endpoint": "tcp://*:5557", "topic": "kv@$(POD_IP):8000@$(MODEL)"}
