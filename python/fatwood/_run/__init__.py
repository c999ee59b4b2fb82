"""Compiles a described graph to programs and runs them, with what a run asks of PyTorch."""
