"""The experiment harness: sweeps, the paper's tables and benchmarks."""
