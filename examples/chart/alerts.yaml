# Alert rules for Prometheus's `rule_files`, which expect the job that scrapes the sidecars to be named kvsidecar.
# The chart makes its PrometheusRule from this file.
groups:
  - name: kvsidecar
    rules:
      - alert: KVSidecarDown
        expr: up{job="kvsidecar"} == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The sidecar at {{ $labels.instance }} does not answer scrapes.
      - alert: KVSidecarStuck
        expr: kvsidecar_statistics_age_seconds{job="kvsidecar"} > 5
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: The request loop of {{ $labels.instance }} is stuck, so all its lookups miss.
      - alert: KVSidecarReloadFailed
        expr: kvsidecar_reload_failed{job="kvsidecar"} == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: The sidecar at {{ $labels.instance }} has refused its new settings, and may not start again with them.
      - alert: KVSidecarUnused
        expr: max by (job) (kvsidecar_clients{job="kvsidecar"}) == 0
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: No engine is attached to any sidecar of {{ $labels.job }}.
      - alert: KVSidecarEngineErrors
        expr: increase(kvsidecar_engine_errors_total{job="kvsidecar"}[10m]) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The module in the engine of {{ $labels.model }} at {{ $labels.instance }} keeps failing.
      - alert: KVSidecarEnginesDiffer
        expr: kvsidecar_identity_mismatch{job="kvsidecar"} == 1
        for: 2h
        labels: {severity: info}
        annotations:
          summary: Engines of {{ $labels.model }} differ in {{ $labels.field }}, so they share no chunks.
      - alert: KVSidecarAuditMismatch
        expr: increase(kvsidecar_audit_mismatches_total{job="kvsidecar"}[1h]) > 0
        labels: {severity: warning}
        annotations:
          summary: An audit at {{ $labels.instance }} found stored KV of {{ $labels.model }} that differs from what the engine computes.
      - alert: KVSidecarModelStopped
        expr: kvsidecar_model_stopped{job="kvsidecar"} == 1
        labels: {severity: critical}
        annotations:
          summary: Audits of {{ $labels.model }} keep failing, so {{ $labels.instance }} has stopped its hits.
      - alert: KVSidecarPoolRefusesChunks
        expr: increase(kvsidecar_refused_chunks_total{job="kvsidecar"}[10m]) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: New chunks keep finding no room in the pool of {{ $labels.instance }}.
      - alert: KVSidecarKeptPrefixMissing
        expr: kvsidecar_kept_missing_chunks{job="kvsidecar"} > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The pool of {{ $labels.instance }} lacks chunks of kept prefixes.
      - alert: KVSidecarKeepRefused
        expr: increase(kvsidecar_refused_keeps_total{job="kvsidecar"}[1h]) > 0
        labels: {severity: warning}
        annotations:
          summary: The sidecar at {{ $labels.instance }} has refused to keep a prefix.
      - alert: KVSidecarTierDown
        expr: kvsidecar_tier_up{job="kvsidecar"} == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The sidecar at {{ $labels.instance }} cannot use {{ $labels.tier }}.
      - alert: KVSidecarTierDropsWrites
        expr: >-
          rate(kvsidecar_tier_dropped_chunks_total{job="kvsidecar"}[10m]) > rate(kvsidecar_tier_written_chunks_total{job="kvsidecar"}[10m])
          and kvsidecar_tier_up{job="kvsidecar"} == 1
        for: 30m
        labels: {severity: info}
        annotations:
          summary: Most chunks of {{ $labels.instance }} never reach {{ $labels.tier }}.
      - alert: KVSidecarTierCorrupt
        expr: increase(kvsidecar_tier_corrupt_chunks_total{job="kvsidecar"}[1h]) > 0
        labels: {severity: warning}
        annotations:
          summary: Chunks have come back damaged from {{ $labels.tier }} to {{ $labels.instance }}.
      - alert: KVSidecarTierUnreadable
        expr: increase(kvsidecar_tier_unreadable_chunks_total{job="kvsidecar"}[10m]) > 0
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: The sidecar at {{ $labels.instance }} keeps finding objects in {{ $labels.tier }} that its keys do not fit.
      - alert: KVSidecarErasureFailed
        expr: increase(kvsidecar_tier_failed_erasures_total{job="kvsidecar"}[1h]) > 0
        labels: {severity: critical}
        annotations:
          summary: The sidecar at {{ $labels.instance }} has given up an erasure in {{ $labels.tier }}.
