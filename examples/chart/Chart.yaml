apiVersion: v2
name: kvsidecar
description: An LLM engine with a KV cache that outlives it
version: 0.2.0
appVersion: 0.2.0
# Native sidecars are on by default from this release.
kubeVersion: ">=1.29.0-0"
