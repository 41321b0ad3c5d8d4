"""Benchmarks beside the fastest peers, and the tools that check, tune, profile and report."""
