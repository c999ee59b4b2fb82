"""Seeded random programs, compared with eager. Run `python -m fuzz --help`."""
