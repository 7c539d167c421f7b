"""Metrics and the run's report."""
