"""Benchmarks: a file per subject, each with a ``cases(device)`` function."""
