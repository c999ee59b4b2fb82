"""Seeded Python programs for `fatwood.compile`, compared with eager. Run `python -m fuzz_python --help`.

`fuzz` varies the tensor operations of a function. This package keeps those trivial, and varies the Python
around them: `places` has where a value lives and how it is read, `variables` how it changes, and
`arithmetic` what is done with it. `programs` crosses them, and `compare` runs the result.
"""
