# Values for the chart: vLLM with its KV events on, where llm-d's scheduler looks for them.
engine:
  labels:
    llm-d.ai/inference-serving: "true"
  args:
    - >-
      --kv-events-config={"enable_kv_cache_events": true, "publisher": "zmq",
      "endpoint": "tcp://*:5557", "topic": "kv@$(POD_IP):8000@$(MODEL)"}
