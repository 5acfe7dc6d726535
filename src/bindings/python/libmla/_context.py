"""The functions of the C API, as methods that raise."""

from __future__ import annotations

import ctypes
import os
import weakref
from typing import Any, NamedTuple

from . import _abi as abi
from ._library import check, lib


class Needs(NamedTuple):
    """mla_call_info"""

    plan_bytes: int
    workspace_bytes: int
    kernel: str
    declined: str


def build_info() -> abi.BuildInfo:
    info = abi.BuildInfo()
    check(lib.mla_get_build_info(info))
    return info


def device_count(backend: abi.Backend = abi.Backend.AUTO) -> int:
    count = ctypes.c_int32()
    check(lib.mla_get_device_count(backend, ctypes.byref(count)))
    return count.value


def _destroy(handle: ctypes.c_void_p, process: int) -> None:
    # A forked child has neither the context's threads nor its GPU.
    if os.getpid() == process:
        lib.mla_context_destroy(handle)
    handle.value = None


class Context:
    """One device of one back end. Threads may share it, and calls release the GIL.

    It lasts until close(), the end of a `with`, or its collection. A stream of 0 is the default one.
    """

    def __init__(
        self, backend: abi.Backend = abi.Backend.AUTO, device: int = 0, cpu_threads: int = 0
    ) -> None:
        self._handle = ctypes.c_void_p()
        args = abi.ContextArgs(backend=backend, device=device, cpu_threads=cpu_threads)
        check(lib.mla_context_create(args, ctypes.byref(self._handle)))
        self._destroy = weakref.finalize(self, _destroy, self._handle, os.getpid())
        # Other threads may be using it then.
        self._destroy.atexit = False  # type: ignore[misc, unused-ignore]

    def close(self) -> None:
        self._destroy()

    def __enter__(self) -> Context:  # noqa: PYI034 (Self needs Python 3.11)
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def device_info(self) -> abi.DeviceInfo:
        return self._describe(lib.mla_get_device_info, abi.DeviceInfo())  # type: ignore[no-any-return]

    def kernels(self) -> list[abi.KernelInfo]:
        return [
            self._describe(lib.mla_get_kernel_info, index, abi.KernelInfo())
            for index in range(lib.mla_kernel_count())
        ]

    def faults(self) -> abi.Fault:
        faults = ctypes.c_uint32()
        check(lib.mla_get_faults(self._handle, ctypes.byref(faults)))
        return abi.Fault(faults.value)

    def clear_faults(self, faults: abi.Fault) -> None:
        check(lib.mla_clear_faults(self._handle, faults))

    def malloc(self, size: int) -> int:
        return self._create(lib.mla_malloc, size)

    def free(self, address: int) -> None:
        check(lib.mla_free(self._handle, address))

    def write(self, address: int, data: bytes, stream: int = 0) -> None:
        check(lib.mla_copy(self._handle, address, data, len(data), stream))

    def read(self, address: int, size: int, stream: int = 0) -> bytes:
        data = ctypes.create_string_buffer(size)
        check(lib.mla_copy(self._handle, data, address, size, stream))
        return data.raw

    def create_stream(self) -> int:
        return self._create(lib.mla_stream_create)

    def destroy_stream(self, stream: int) -> None:
        check(lib.mla_stream_destroy(self._handle, stream))

    def synchronize(self, stream: int = 0) -> None:
        check(lib.mla_synchronize(self._handle, stream))

    def cache_append(self, args: abi.AppendArgs, stream: int = 0) -> None:
        check(lib.mla_cache_append(self._handle, args, stream))

    def cache_gather(self, args: abi.GatherArgs, stream: int = 0) -> None:
        check(lib.mla_cache_gather(self._handle, args, stream))

    def prepare(self, args: abi.PrepareArgs, stream: int = 0) -> None:
        check(lib.mla_prepare(self._handle, args, stream))

    def decode_query(self, args: abi.AttentionArgs) -> Needs:
        return self._query(lib.mla_decode_query, args)

    def get_sched_meta(self, args: abi.AttentionArgs, stream: int = 0) -> None:
        check(lib.mla_get_sched_meta(self._handle, args, stream))

    def decode(self, args: abi.AttentionArgs, stream: int = 0) -> None:
        check(lib.mla_decode(self._handle, args, stream))

    def prefill_query(self, args: abi.AttentionArgs) -> Needs:
        return self._query(lib.mla_prefill_query, args)

    def prefill(self, args: abi.AttentionArgs, stream: int = 0) -> None:
        check(lib.mla_prefill(self._handle, args, stream))

    def prefill_and_prepare(
        self, attention: abi.AttentionArgs, epilogue: abi.PrepareArgs, stream: int = 0
    ) -> None:
        check(lib.mla_prefill_and_prepare(self._handle, attention, epilogue, stream))

    def merge(self, args: abi.MergeArgs, stream: int = 0) -> None:
        check(lib.mla_merge(self._handle, args, stream))

    def topk(self, args: abi.TopkArgs, stream: int = 0) -> None:
        check(lib.mla_topk(self._handle, args, stream))

    def select_query(self, args: abi.SelectArgs) -> Needs:
        return self._query(lib.mla_select_query, args)

    def select(self, args: abi.SelectArgs, stream: int = 0) -> None:
        check(lib.mla_select(self._handle, args, stream))

    def vsa_query(self, args: abi.VsaArgs) -> Needs:
        return self._query(lib.mla_vsa_query, args)

    def vsa(self, args: abi.VsaArgs, stream: int = 0) -> None:
        check(lib.mla_vsa(self._handle, args, stream))

    def scan_query(self, args: abi.ScanArgs) -> Needs:
        return self._query(lib.mla_scan_query, args)

    def scan(self, args: abi.ScanArgs, stream: int = 0) -> None:
        check(lib.mla_scan(self._handle, args, stream))

    def prefill_backward_query(self, args: abi.PrefillBackwardArgs) -> Needs:
        return self._query(lib.mla_prefill_backward_query, args)

    def prefill_backward(self, args: abi.PrefillBackwardArgs, stream: int = 0) -> None:
        check(lib.mla_prefill_backward(self._handle, args, stream))

    def vsa_backward_query(self, args: abi.VsaBackwardArgs) -> Needs:
        return self._query(lib.mla_vsa_backward_query, args)

    def vsa_backward(self, args: abi.VsaBackwardArgs, stream: int = 0) -> None:
        check(lib.mla_vsa_backward(self._handle, args, stream))

    def scan_backward_query(self, args: abi.ScanBackwardArgs) -> Needs:
        return self._query(lib.mla_scan_backward_query, args)

    def scan_backward(self, args: abi.ScanBackwardArgs, stream: int = 0) -> None:
        check(lib.mla_scan_backward(self._handle, args, stream))

    def _create(self, function: Any, *args: int) -> int:
        made = ctypes.c_void_p()
        check(function(self._handle, *args, ctypes.byref(made)))
        return made.value or 0

    def _describe(self, function: Any, *args: Any) -> Any:
        """Fills the last argument, with copies of the strings that the context owns."""
        check(function(self._handle, *args))
        for name, ctype in args[-1]._fields_:
            if ctype is ctypes.c_char_p:
                setattr(args[-1], name, getattr(args[-1], name))
        return args[-1]

    def _query(self, function: Any, args: ctypes.Structure) -> Needs:
        info = abi.CallInfo()
        check(function(self._handle, args, info))
        kernel, declined = info.kernel or b"", info.declined or b""
        return Needs(info.plan_bytes, info.workspace_bytes, kernel.decode(), declined.decode())
