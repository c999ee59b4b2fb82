"""Exported models: `write.py` makes the file, and `load.py` runs one without PyTorch."""
