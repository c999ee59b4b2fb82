"""Decoding loops, apart from any library."""
