# Values for the chart: SGLang in place of vLLM.
engine:
  kind: sglang
  image: lmsysorg/sglang:v1.0.1
