"""The benchmarks. Each measures its peers in the same run, turn by turn, so that ratios hold."""
