"""`python -m kvsidecar.selftest` checks and times the copies on this machine. It needs only torch."""
