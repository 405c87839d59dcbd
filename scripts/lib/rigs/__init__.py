"""Real processes and servers for the tests, the benchmarks and the chaos run."""
