"""What a layer of a cache holds in place of its keys and values, between the steps of a loop."""

from typing import Any, NoReturn


class _InUse:
    def __getattr__(self, name: str) -> NoReturn:
        kind = AttributeError if name.startswith("_") else RuntimeError
        raise kind(
            "Fatwood's decoding loop is using this cache. It can be read when `generate` has returned."
        )

    def __reduce_ex__(self, _protocol: object) -> Any:
        return self.shape  # A copy would be no cache.


IN_USE: Any = _InUse()
