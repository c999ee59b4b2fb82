"""The parts of the backend for `torch.compile`, whose entry point is `fatwood.backend`."""
