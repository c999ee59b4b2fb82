"""`fatwood.compile`: record a real call, then replay it for every call that passes its guards.

    watch    what the call's Python reads and changes, and which native code it calls
    record   what it does with tensors; a rehearsal on fakes adds gradients and symbols
    guard    what a later call must be like
    replay   the compiled plan, and the call's results and changes made from its outputs

`cache.py` chooses how each call runs, and `recording.py` takes one through these stages. Each imports only
those above it. Whatever a stage cannot account for is a refusal, and the call then runs as Python.
"""
