"""The option `verify`: compares a compiled graph with eager, and finds the operator at which they part.

`first_run.py` is the way in. It imports the rest only if the option is set.
"""
