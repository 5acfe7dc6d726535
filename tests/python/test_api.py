"""The layer over the C API, which needs no PyTorch."""

import ctypes
import re
import struct
import subprocess
import sys
from pathlib import Path

import libmla
import pytest

INCLUDE = Path(__file__).resolve().parents[2] / "include"


def test_structs_match_the_header():
    headers = sorted(INCLUDE.glob("mla/*.h"))
    names = re.findall(r"typedef struct (\w+) \{", "".join(path.read_text() for path in headers))
    claims = []
    for name in names:
        kind = getattr(libmla, name.removeprefix("mla_").title().replace("_", ""))
        claims.append(f"sizeof({name}) == {ctypes.sizeof(kind)}")
        for field, _ in kind._fields_:
            claims.append(f"offsetof({name}, {field}) == {getattr(kind, field).offset}")
            claims.append(f"sizeof((({name}*)0)->{field}) == {getattr(kind, field).size}")
    assert "mla_attention_args" in names
    source = "".join(f'#include "{path}"\n' for path in [*headers, "stddef.h"])
    source += "".join(f'_Static_assert({claim}, "{claim}");\n' for claim in claims)
    subprocess.run(
        ["cc", "-fsyntax-only", "-xc", "-", "-I", INCLUDE], input=source.encode(), check=True
    )


def test_importing_it_leaves_torch_out():
    subprocess.run(
        [sys.executable, "-c", "import libmla, sys; assert 'torch' not in sys.modules"], check=True
    )


def test_a_misspelt_field_is_refused():
    with pytest.raises(AttributeError, match="page_sise"):
        libmla.Cache(page_sise=64)


def test_errors_have_a_status_and_name_the_field():
    with pytest.raises(libmla.Error, match="cpu_threads is -1") as caught:
        libmla.Context(cpu_threads=-1)
    assert caught.value.status == libmla.Status.ERROR_INVALID_ARGUMENT


def test_a_closed_context_fails_but_its_strings_last():
    with libmla.Context(libmla.Backend.CPU, cpu_threads=3) as context:
        device, kernels = context.device_info(), context.kernels()
    assert device.compute_units == 3
    assert device.name.decode().isprintable()
    assert (kernels[-1].name, kernels[-1].unavailable) == (b"cpu_scan_backward", None)
    with pytest.raises(libmla.Error, match="context is NULL"):
        context.malloc(1)


def test_decodes_and_reports_a_fault():
    context = libmla.Context()
    stream = context.create_stream()

    def upload(code, *values):
        data = struct.pack(f"{len(values)}{code}", *values)
        address = context.malloc(len(data))
        context.write(address, data, stream)
        return address

    one, two, three = 0x3F80, 0x4000, 0x4040
    cache = libmla.Cache(
        format=libmla.Format.BF16, num_pages=2, page_size=1, d_qk=1, data=upload("H", one, three)
    )
    args = libmla.AttentionArgs(
        batch=1,
        heads=1,
        q=upload("H", 0),
        cache=ctypes.pointer(cache),
        kv_lens=upload("i", 3),
        page_table=upload("i", 1, 7, 0),
        page_table_len=3,
        out=upload("H", 0),
    )
    args.workspace_bytes = context.decode_query(args).workspace_bytes
    args.workspace = context.malloc(args.workspace_bytes)
    context.decode(args, stream)
    assert context.read(args.out, 2, stream) == struct.pack("H", two)
    assert context.faults() == libmla.Fault.PAGE_ID
    context.clear_faults(libmla.Fault.PAGE_ID)
    assert not context.faults()
    context.free(args.workspace)
    context.destroy_stream(stream)
