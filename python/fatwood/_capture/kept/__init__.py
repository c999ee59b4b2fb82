"""Keeps recordings on disk, so that a later process need not make them again.

A kept recording has all its guards, and is used only for a call that passes them. Where they name an object,
such as a function or a class, `objects.py` finds its like in the new process. `codec.py` writes and reads the
rest as plain data, and `store.py` decides what is kept, and under which key.
"""


class NotKeptError(Exception):
    """A recording cannot be kept, or one that was kept does not apply."""
