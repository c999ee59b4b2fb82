"""Memory of the host that a GPU's kernels can address as if it were the GPU's own, only more slowly."""

import ctypes
import functools

from fatwood._system.platforms import CUDA_DRIVER

PORTABLE_AND_MAPPED = 3  # Flags of `cuMemHostAlloc`.


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL(CUDA_DRIVER)


class MappedBlock:
    """It belongs to the current context. PyTorch's own pinned memory would be rounded up, and kept."""

    def __init__(self, length: int) -> None:
        self._driver, self._context, self._address = _driver(), ctypes.c_void_p(), ctypes.c_void_p()
        if self._driver.cuCtxGetCurrent(ctypes.byref(self._context)) or self._driver.cuMemHostAlloc(
            ctypes.byref(self._address), ctypes.c_size_t(length), PORTABLE_AND_MAPPED
        ):
            raise MemoryError(f"the driver could not pin {length} bytes")
        self.__cuda_array_interface__ = {
            "shape": (length,),
            "typestr": "|u1",
            "data": (self._address.value, False),
            "version": 2,
        }

    def __del__(self) -> None:
        """Any thread may drop the last tensor, while kernels that use it have yet to run."""
        if self._address and not self._driver.cuCtxPushCurrent_v2(self._context):
            self._driver.cuCtxSynchronize()
            self._driver.cuMemFreeHost(self._address)
            self._driver.cuCtxPopCurrent_v2(None)
