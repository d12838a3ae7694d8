"""The kernels as machine code, compiled once for each processor.

Numba's own cache would need Numba, which costs every command a second and 80 MB. It would also miss a change in any
file but one.
"""

import contextlib
import functools
import hashlib
import sys
from pathlib import Path
from typing import Any

import llvmlite
import platformdirs
from llvmlite import binding

from cftokens.backends.transformers.cpu import jobs
from cftokens.base import files
from cftokens.base.errors import Error

_HERE = Path(__file__).parent
_ENTRY = "cftokens_work"


@functools.cache
def entry_address() -> int:
    """Of the C function that takes the address of a job."""
    return _engine().get_function_address(_ENTRY)


def object_code(machine: Any) -> bytes:
    """For any of LLVM's target machines."""
    import numba

    from cftokens.backends.transformers.cpu.kernels.layer import work

    function = numba.cfunc("void(int64)", error_model="numpy")(lambda address: work(address))
    module = binding.parse_assembly(function.inspect_llvm())
    module.get_function(function.native_name).name = _ENTRY
    # Numba's helpers only report an exception, and no kernel raises one.
    helpers = [one.name for one in module.functions if one.is_declaration and one.name.startswith(("numba_", "NRT_"))]
    module.link_in(binding.parse_assembly("".join(f"define void @{name}() {{ ret void }}\n" for name in helpers)))
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    return machine.emit_object(module)


@functools.cache
def _engine() -> Any:
    """The code lives as long as this does."""
    if not jobs.HAS_INSTRUCTIONS:
        raise RuntimeError("it needs a processor with AVX2")
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    processor = {"cpu": binding.get_host_cpu_name(), "features": binding.get_host_cpu_features().flatten()}
    target = binding.Target.from_triple(binding.get_process_triple())
    machine = target.create_target_machine(**processor, opt=3, jit=True)
    code = _kept_code(machine, repr((machine.triple, processor, jobs.LANES, llvmlite.__version__)))
    engine = binding.create_mcjit_compiler(binding.parse_assembly(""), machine)
    engine.add_object_file(binding.ObjectFileRef.from_data(code))
    engine.finalize_object()
    return engine


def _kept_code(machine: Any, description: str) -> bytes:
    """The file lies beside the package's bytecode, or else in the user's cache. It begins with its own hash."""
    sources = [_HERE / "jobs.py", Path(__file__), *sorted(_HERE.glob("kernels/*.py"))]
    key = hashlib.sha256(description.encode() + b"".join(path.read_bytes() for path in sources)).hexdigest()
    folders = _HERE / "__pycache__", platformdirs.user_cache_path("cftokens")
    paths = [folder / f"kernels-{key[:20]}.o" for folder in folders]
    for path in paths:
        with contextlib.suppress(OSError):
            kept = path.read_bytes()
            if kept[:32] == hashlib.sha256(kept[32:]).digest():
                return kept[32:]
    print("Compiling the kernels for this processor. That happens only once.", file=sys.stderr, flush=True)
    code = object_code(machine)
    for path in paths:
        with contextlib.suppress(OSError, Error):
            files.write_atomically(path, hashlib.sha256(code).digest() + code)
            break
    return code
