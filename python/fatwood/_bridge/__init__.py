"""Describes a graph of ATen calls, with its tensors and symbolic sizes, to the compiler in C."""
