"""Runs the decoding loop of transformers' `generate` as one plan. No other package knows transformers.

`generate` prepares its inputs, cache, processors and criteria, and then calls a method for the way of
decoding. While a compiled call is under way, those methods have stand-ins. docs/generation.md describes the
result.
"""

import sys


def register() -> None:
    """A program that has not imported transformers has no use for it."""
    if "transformers" in sys.modules:
        from fatwood._integrations.transformers import stand_ins

        stand_ins.install()
