"""From a kernel to machine code. It needs no GPU."""

import hashlib
import json
import os
import re
from functools import cache, lru_cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from .._errors import UnsupportedError
from .signature import STRUCT_CODES, Kernel, function_and_parameters, nested

_BITS = {"i": [32], "f": [32], "q": [64], "P": [64], "M": [8, *[32] * 4, *[64] * 4]}


@lru_cache(256)
def compile_for(kernel: Kernel, sm: int) -> bytes:
    """A line of JSON that says how to launch the kernel, and then its machine code."""
    try:
        import triton
        from triton.backends.compiler import GPUTarget

        function, parameters = function_and_parameters(kernel)
        types = nested(function, [parameter.kind for parameter in parameters])
        constants = _constants(kernel)
        types |= dict.fromkeys(constants, "constexpr")
        absent: dict[Any, Any] = {
            each.path: None for each in parameters if each.kind == "constexpr"
        }
        passed = [each for each in parameters if each.path not in absent]
        hints = {
            each.path: [["tt.divisibility", each.multiple]] for each in passed if not each.block
        }
        compiled = triton.compile(
            triton.compiler.ASTSource(function, types, constants | absent, hints),
            target=GPUTarget("cuda", sm, 32),
            options={
                "num_warps": kernel.warps,
                "maxnreg": kernel.registers,
                "enable_fp_fusion": True,  # the default, but Triton 3.9 warns if it is unset
            },
        )
    except Exception as error:
        raise UnsupportedError(f"Triton could not compile {kernel.name}: {error}") from error
    made = compiled.metadata
    codes = "".join("M" if each.block else STRUCT_CODES.get(each.kind, "P") for each in passed)
    _check_parameters(codes, compiled)
    maps = made.tensordesc_meta if kernel.maps else ()
    launch = {
        "compiler": f"Triton {triton.__version__}",
        "name": made.name,
        "parameters": codes,
        "maps": [{"block": each["block_size"], "swizzle": each["swizzle"]} for each in maps],
        "threads": 32 * made.num_warps,
        "shared_bytes": made.shared,
        "follows_closely": kernel.follows_closely,
    }
    return json.dumps(launch).encode() + b"\n" + compiled.asm["cubin"]


@cache
def identify_toolchain() -> str:
    """Text that changes with the version of Triton or of its ptxas, found without importing it."""
    spec = find_spec("triton")
    if spec is None or spec.origin is None:
        return ""
    entry = Path(spec.origin)  # it holds the version
    overrides = [path for name, path in os.environ.items() if name.startswith("TRITON_PTXAS")]
    binaries = *entry.parent.glob("_C/libtriton*"), *entry.parent.glob("backends/nvidia/bin/ptxas*")
    paths = *binaries, *map(Path, overrides)
    sizes = [path.stat().st_size for path in paths if path.is_file()]
    return repr((hashlib.sha256(entry.read_bytes()).hexdigest(), sorted(overrides), sorted(sizes)))


def _check_parameters(codes: str, compiled: Any) -> None:
    """The launcher packs the arguments itself, so a Triton that expects others cannot be used."""
    entry = compiled.asm["ptx"].partition(".entry")[2].partition(")")[0]
    found = [int(bits) for bits in re.findall(r"\.param (?:\.align \d+ )?\.\w(\d+)", entry)]
    wanted = [bits for code in codes for bits in _BITS[code]]
    spare = found[len(wanted) :]
    fits = found[: len(wanted)] == wanted and spare == [64] * min(len(spare), 4)
    if not fits or compiled.metadata.global_scratch_size:
        raise UnsupportedError("this version of Triton passes a kernel's arguments in another way")


def _constants(kernel: Kernel) -> dict[str, Any]:
    import triton.language as tl

    return {
        name: tl.constexpr(
            value._make(map(tl.constexpr, value)) if hasattr(value, "_make") else value
        )
        for name, value in kernel.constants
    }
