"""A `Memory` with no GPU: buffers are host arrays, and kernels run in Triton's interpreter.

It is stricter than the hardware. New buffers are full of NaN and −1. A load or store outside the buffers that the
launch was given is an error, as is a pointer that is less aligned than the compiler is told. While a graph is recorded
nothing runs, and allocating or copying is an error.

It also repairs the interpreter, whose bfloat16 products multiply the bit patterns and whose casts truncate. It needs
no TRITON_INTERPRET, so one process can both interpret and compile.
"""

import dataclasses
import math
import re
from collections import Counter
from contextlib import ExitStack, contextmanager
from functools import cache
from types import SimpleNamespace
from unittest.mock import patch

import ml_dtypes
import numpy as np
import triton
import triton.language as tl
from triton.language import core
from triton.runtime import interpreter
from triton.runtime.interpreter import TensorHandle

from paddlewheel.ops.cuda import Gpu, Memory
from paddlewheel.ops.cuda.compiler import argument_of, kernel_of

# So few multiprocessors that small shapes already reach the wide tiles.
SMALL_GPU = Gpu("interpreter", capability=90, processors=2, shared_bytes=227 << 10)
_TYPES = {"fp32": tl.float32, "bf16": tl.bfloat16, "fp8e4nv": tl.float8e4nv, "i8": tl.int8, "i32": tl.int32}
_NARROW = {tl.bfloat16: ml_dtypes.bfloat16, tl.float8e4nv: ml_dtypes.float8_e4m3fn}  # which it keeps as integers
_STREAM, _CAPTURING_STREAM = 1, 2
_builder = interpreter.interpreter_builder
_regions = []  # the address ranges that the running launch may touch


class HostBuffer:
    def __init__(self, data):
        self.bytes = data
        self.shape = data.shape

    def data_ptr(self):
        return self.bytes.ctypes.data


class InterpretedMemory(Memory):
    """`calls` counts what was asked of it, and `ran` lists the launches that ran."""

    def __init__(self, gpu=SMALL_GPU):
        self.gpu = gpu
        self.calls = Counter()
        self.ran = []
        self._captured = None

    def _count(self, call):
        assert self._captured is None, f"{call} while a graph is being captured"
        self.calls[call] += 1

    def allocate(self, size):
        self._count("allocate")
        return HostBuffer(np.full(size, 0xFF, np.uint8))

    def upload(self, buffer, data):
        self._count("upload")
        buffer.bytes[: data.size] = data

    def download(self, buffer, size):
        self._count("download")
        self.calls["downloaded bytes"] += size
        return buffer.bytes[:size].copy()

    def free_bytes(self):
        return 1600 << 20  # 64 MiB more than sizing keeps free

    def stream(self):
        return _STREAM if self._captured is None else _CAPTURING_STREAM

    def synchronize(self):
        self._count("synchronize")

    def record(self, launch_all):
        self._count("record")
        self._captured = launches = []
        launch_all()
        self._captured = None

        def replay():
            self._count("replay")
            self.run(launches)

        return replay

    def bind(self, launch):
        self._count("bind")

        def queue(stream):
            assert stream == self.stream(), "launched on another stream than the current one"
            if self._captured is None:
                self._count("launch")
                self.run([launch])
            else:
                self._captured.append(launch)

        return queue

    def run(self, launches):
        self.ran += launches
        with _interpreting():
            for launch in launches:
                _regions[:] = [(buffer.data_ptr(), buffer.data_ptr() + buffer.shape[0]) for buffer in launch.buffers]
                _interpret(launch)


class IdleMemory(InterpretedMemory):
    """Lists launches without running them, for tests of what is launched."""

    def run(self, launches):
        self.ran += launches


def with_copies_of(real, **attributes):
    """An interpreted memory that allocates and copies as the class `real` does, given attributes that name the CPU."""
    borrowed = {name: getattr(real, name) for name in ("allocate", "upload", "download")}
    return type(real.__name__, (InterpretedMemory,), borrowed | attributes)()


def _interpret(launch):
    arguments = {name: tl.constexpr(it) if isinstance(it, int) else it for name, it in launch.variant.constants}
    for name, spelling, multiple_of_16 in launch.variant.parameters:
        if spelling.startswith("tensordesc"):
            arguments[name] = _descriptor(launch.values[name], spelling)
            continue
        value, element = launch.values[name], _TYPES[spelling.lstrip("*")]
        assert not (multiple_of_16 and value % 16), f"{name} is not a multiple of 16"
        type_ = tl.pointer_type(element) if spelling[0] == "*" else element
        arguments[name] = tl.tensor(TensorHandle(np.array([value], interpreter._get_np_dtype(type_)), type_), type_)
    kernel = _rewritten(kernel_of(launch.variant).fn)
    _builder.set_grid_dim(*launch.grid)
    for program in reversed(list(np.ndindex(launch.grid))):  # a GPU promises no order
        _builder.set_grid_idx(*program)
        kernel(**arguments)


def _descriptor(value, spelling):
    """All of its array must lie in one buffer, though the kernel may read only part."""
    element, host = _TYPES[re.match(r"tensordesc<(\w+)", spelling)[1]], argument_of(value)
    _inside_a_buffer(value.address, value.address + math.prod(value.shape) * value.dtype.itemsize - 1)
    base = tl.pointer_type(element)
    return interpreter.interpreter_semantic.make_tensor_descriptor(
        tl.tensor(TensorHandle(np.array([value.address], np.uint64), base), base),
        host.shape,
        [*host.strides[:-1], tl.constexpr(1)],
        [tl.constexpr(side) for side in host.block_shape],
    )


def _inside_a_buffer(low, high):
    assert any(start <= low and high < end for start, end in _regions), "an access outside every buffer"


@cache
def _rewritten(function):
    return interpreter.InterpretedFunction(function).rewrite()


@contextmanager
def _interpreting():
    def checked(access, mask_at):
        def inside_one_buffer(*arguments, **options):
            pointers = next(argument for argument in arguments if isinstance(argument, TensorHandle))
            addresses = pointers.data[np.broadcast_to(arguments[mask_at].data.astype(bool), pointers.data.shape)]
            if addresses.size:
                _inside_a_buffer(int(addresses.min()), int(addresses.max()))
            return access(*arguments, **options)

        return inside_one_buffer

    repairs = {
        "create_masked_load": checked(_builder.create_masked_load, mask_at=1),
        "create_masked_store": checked(_builder.create_masked_store, mask_at=2),
        "create_atomic_rmw": checked(_builder.create_atomic_rmw, mask_at=3),
        "create_splat": _splat,
        "create_dot": _dot,
        "create_inline_asm": _inline_asm,
        "cast_impl": _cast,
        "create_fp_to_fp": _cast,
        "get_bf16": lambda value: _handle(np.array([value]), tl.bfloat16),
        "options": dataclasses.replace(_builder.options, sanitize_overflow=False),
    }
    with ExitStack() as stack:
        stack.enter_context(np.errstate(all="ignore"))
        stack.enter_context(patch.multiple(_builder, create=True, **repairs))
        stack.enter_context(patch.object(triton.JITFunction, "__call__", _call))
        scope = interpreter._LangPatchScope()
        stack.callback(scope.restore)
        for owner, name, value in _language_patches():
            scope.set_attr(owner, name, value)
        yield


@cache
def _language_patches():
    """What the interpreter puts in place of Triton's language, which is slow to work out, and our shortcuts."""
    scope = interpreter._patch_lang(_interpreting.__wrapped__)  # patches `tl` and `core`, which that function sees
    patches = {(owner, name): vars(owner)[name] for owner, name, _ in scope._changes}
    scope.restore()
    patches[core.tensor, "__index__"] = lambda self: self.handle.data.item()
    return [(owner, name, value) for (owner, name), value in (patches | _shortcuts()).items()]


def _shortcuts():
    """The interpreter works out the same few types and shapes anew in every operation. These remember them."""
    new_tensor, new_block_type, numpy_type = core.tensor.__init__, core.block_type.__init__, interpreter._get_np_dtype
    tensors, block_types, numpy_types = {}, {}, {}

    def tensor(self, handle, type):
        if type.name not in tensors:
            new_tensor(self, None, type)
            tensors[type.name] = vars(self).copy()
        self.__dict__ = {**tensors[type.name], "handle": handle}

    def block_type(self, element_ty, shape):
        key = element_ty.name, *[side if type(side) is int else core._unwrap_if_constexpr(side) for side in shape]
        if key not in block_types:
            new_block_type(self, element_ty, shape)
            block_types[key] = vars(self).copy()
        self.__dict__ = block_types[key].copy()

    def to_numpy(type):
        if type.name not in numpy_types:
            numpy_types[type.name] = numpy_type(type)
        return numpy_types[type.name]

    return {
        (core.tensor, "__init__"): tensor,
        (core.block_type, "__init__"): block_type,
        (interpreter, "_get_np_dtype"): to_numpy,
    }


def _call(function, *arguments, **keywords):
    return _rewritten(function.fn)(*arguments, **keywords)


def _values(handle):
    return handle.data.view(_NARROW[handle.dtype]).astype(np.float32) if handle.dtype in _NARROW else handle.data


def _handle(values, type_):
    if type_ in _NARROW:
        values = values.astype(np.float32).astype(_NARROW[type_]).view(interpreter._get_np_dtype(type_))
    return TensorHandle(values.astype(interpreter._get_np_dtype(type_)), type_)


def _cast(source, type_, rounding=None):
    return _handle(_values(source), type_.scalar)


def _inline_asm(code, constraints, operands, *options):
    assert code == "fma.rn.bf16x2 $0, $1, $2, $3;"
    a, b, c = (np.ascontiguousarray(each.data).view(ml_dtypes.bfloat16).astype(np.float64) for each in operands)
    result = TensorHandle((a * b + c).astype(ml_dtypes.bfloat16).view(np.int32), tl.int32)
    return SimpleNamespace(get_result=lambda number: result)


def _splat(type_, scalar):
    """The interpreter's own turns the result of comparing two integers back into an integer."""
    return TensorHandle(np.full(type_.shape, scalar.data.item(), scalar.data.dtype), type_.scalar)


def _dot(left, right, sums, *options):
    """Like a tensor core: 16 exact products at a time, then one rounding. So the order of the inputs shows."""
    a, b, total = _values(left).astype(np.float64), _values(right).astype(np.float64), sums.data
    for start in range(0, len(b), 16):
        total = (total + a[:, start : start + 16] @ b[start : start + 16]).astype(np.float32)
    return TensorHandle(total, tl.float32)
