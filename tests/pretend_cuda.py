"""A pretend CUDA device with real values. Like a real one, it refuses mixed devices and `.numpy()`.

It also counts operators, launches, and the times that the host would wait for it. It says nothing of speed.
"""

import contextlib
import ctypes
import sys
from collections import Counter
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

aten = torch.ops.aten
GPU = torch.device("cuda", 0)
_INDEXING = (aten.index.Tensor, aten.index_put_.default, aten.index_put.default, aten._index_put_impl_.default)
_READING = ("_local_scalar", "item", "is_nonzero", "nonzero", "equal", "allclose")


#: Operators that allocate or describe a tensor, and start no kernel.
_NO_KERNEL = ("empty", "new_empty", "_unsafe_view", "is_", "sym_", "_local_scalar")
_TWO_KERNELS = ("fused_linear.default", "step_attention.default")


class Counts:
    def __init__(self):
        self.reset()

    def reset(self):
        #: By the place in our code or in a library's.
        self.waits = Counter()
        self.operators = Counter()
        #: Those of the operators that would start a kernel or a copy.
        self.launches = Counter()
        #: For each call of attention, the kernel that CUDA would choose.
        self.attention = Counter()
        #: What is added to every 16-bit product, to play a faulty one.
        self.product_error = 0

    def wait(self):
        frame = sys._getframe()
        while frame.f_back and not frame.f_globals["__name__"].startswith(("cftokens.", "transformers.")):
            frame = frame.f_back
        self.waits[f"{frame.f_globals['__name__']}:{frame.f_code.co_name}"] += 1


counts = Counts()
#: By an operator's name, a function that runs in its place.
stand_ins = {"scaled_dot_product_attention.default": lambda *given, **named: _attend(*given, **named)}


class OnGpu(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, values):
        layout = {"strides": values.stride(), "storage_offset": values.storage_offset(), "dtype": values.dtype}
        with torch.inference_mode(False):
            self = torch.Tensor._make_wrapper_subclass(cls, values.shape, device=GPU, **layout)
        self.held = values
        return self

    def __repr__(self):
        return f"OnGpu({self.held!r})"

    def tolist(self):
        counts.wait()
        return self.held.tolist()

    def numpy(self):
        raise TypeError("can't convert cuda device type tensor to numpy")

    @classmethod
    def __torch_dispatch__(cls, operator, types, arguments=(), keywords=None):
        return _run(operator, arguments, dict(keywords or {}))


def _held(value):
    return value.held if isinstance(value, OnGpu) else value


def _run(operator, arguments, keywords):
    name = operator.__name__
    if name.startswith(("to.", "type_as")) and operator.namespace == "aten":
        with _Dispatch():
            return operator.decompose(*arguments, **keywords)
    tensors = [value for value in tree_leaves((arguments, keywords)) if isinstance(value, torch.Tensor)]
    uses_gpu, asked = any(isinstance(tensor, OnGpu) for tensor in tensors), keywords.get("device")
    if not uses_gpu and (asked is None or asked.type != "cuda"):
        return operator(*arguments, **keywords)
    counts.operators[name] += 1
    on_host = any(not isinstance(tensor, OnGpu) and tensor.dim() for tensor in tensors)
    writes_host = operator._schema.is_mutable and type(arguments[0]) is torch.Tensor
    if operator is aten.copy_.default or (operator in _INDEXING and isinstance(arguments[0], OnGpu)):
        crosses = on_host
    elif uses_gpu and (on_host or writes_host):
        raise RuntimeError(f"Expected all tensors to be on the same device: {name}")
    else:
        moves = operator is aten._to_copy.default and asked is not None and asked.type != arguments[0].device.type
        crosses = moves and not keywords.get("non_blocking")
    if crosses or name.startswith(_READING):
        counts.wait()
    if asked is not None:
        keywords["device"] = torch.device("cpu")
    plain, named = tree_map(_held, (arguments, keywords))
    if operator is aten.mm.dtype:  # 16-bit inputs, summed in float32. A CPU lacks it.
        assert plain[0].dtype == plain[1].dtype == torch.bfloat16
        output = plain[0].float() @ plain[1].float() + counts.product_error
    else:
        output = stand_ins.get(name, operator)(*plain, **named)
    if _launches(operator, plain, output):
        counts.launches[name] += 2 if name in _TWO_KERNELS else 1
    if operator._schema.is_mutable and (changed := [tensor for tensor in tensors if _held(tensor) is output]):
        return changed[0]
    stays = asked is None or asked.type == "cuda"
    return tree_map(lambda value: OnGpu(value) if stays and isinstance(value, torch.Tensor) else value, output)


def _launches(operator, arguments, output):
    if operator.is_view:  # `reshape` and `contiguous` copy when they must
        return any(view.untyped_storage() is not arguments[0].untyped_storage() for view in tree_leaves(output))
    return not operator.__name__.startswith(_NO_KERNEL)


def _attend(*arguments, **keywords):
    """CUDA's kernels lay their output out as [rows, tokens, heads, size]."""
    output = aten.scaled_dot_product_attention.default(*arguments, **keywords)
    return output.transpose(1, 2).contiguous().transpose(1, 2)


class _Dispatch(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        return _run(operator, arguments, dict(keywords or {}))


class _Factories(TorchFunctionMode):
    """What torch does before it dispatches, and would ask a real device for."""

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        keywords = keywords or {}
        if function in (torch.tensor, torch.as_tensor) and keywords.get("device") is not None:
            return function(*arguments, **keywords | {"device": None}).to(keywords["device"])
        if not (arguments and isinstance(first := arguments[0], OnGpu)):
            return function(*arguments, **keywords)
        if function is torch.Tensor.new_tensor:
            return torch.tensor(arguments[1], dtype=first.dtype).to(GPU)
        if function is torch.nn.functional.scaled_dot_product_attention:
            assert not torch.backends.cuda.cudnn_sdp_enabled()
            counts.attention[_attention_kernel(*arguments[:2])] += 1
            return _run(aten.scaled_dot_product_attention.default, arguments, keywords)
        if function in (torch.Tensor.__getitem__, torch.Tensor.__setitem__):
            index = arguments[1] if isinstance(arguments[1], tuple) else (arguments[1],)
            index = tuple(torch.tensor(part, dtype=torch.long) if isinstance(part, list) else part for part in index)
            values = [
                torch.tensor(one, dtype=first.dtype) if isinstance(one, int | float) else one for one in arguments[2:]
            ]
            arguments = (first, index, *values)
        return function(*arguments, **keywords)


def _attention_kernel(query, key):
    """Flash attention has no float32, and the memory-efficient kernel no grouped heads."""
    if query.dtype != torch.float32:
        return "flash"
    return "memory-efficient" if query.shape[1] == key.shape[1] else "math"


@contextlib.contextmanager
def device():
    """Inside, models that are loaded by name land on the pretend device."""
    from cftokens.backends.transformers import weights

    load_weights, generator = weights.load_weights, torch.Generator

    def load_there(*arguments):
        with torch.utils._python_dispatch._disable_current_modes():
            model, is_exact = load_weights(*arguments)
        move(model)
        return model, is_exact

    counts.reset()
    with (
        _device_guard(),
        mock.patch("torch.cuda._lazy_init"),
        mock.patch("torch.cuda.get_device_capability", lambda *_: (8, 0)),
        mock.patch("torch.Generator", lambda *_: generator()),
        mock.patch("torch.cuda.is_current_stream_capturing", lambda: False),
        mock.patch.object(weights, "load_weights", load_there),
        _Factories(),
        _Dispatch(),
    ):
        yield counts


@contextlib.contextmanager
def _device_guard():
    """A CPU build has no guard to switch CUDA devices with. The CPU's, which does nothing, stands in."""
    library = Path(torch.__file__).parent / "lib/libc10.so"
    if not library.exists():
        pytest.skip("the pretend device needs Linux")
    guards = (ctypes.c_void_p * 2).in_dll(ctypes.CDLL(library), "_ZN3c104impl26device_guard_impl_registryE")
    before, guards[1] = guards[1], guards[0]
    try:
        yield
    finally:
        guards[1] = before


def move(model):
    for module in model.modules():
        _move(module)


def _move(module):
    for store in (module._parameters, module._buffers):
        for name, tensor in store.items():
            if tensor is not None:
                store[name] = OnGpu(tensor.detach().as_subclass(torch.Tensor))
                vars(store[name]).update(vars(tensor))
                if getattr(tensor, "SCB", None) is not None:
                    store[name].SCB = OnGpu(tensor.SCB)
