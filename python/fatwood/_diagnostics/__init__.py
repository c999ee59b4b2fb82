"""Counts, logs and warns of what happens, for `stats` and for reports. Nothing here imports PyTorch."""
