"""Writing a vectorised loop as Python expressions, and compiling it for this CPU with llvmlite.

llvmlite is numba's compiler. Used directly, it is ready in a tenth of the time, which a short run feels.
"""

import ctypes
import hashlib
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partialmethod
from pathlib import Path
from typing import Any, NamedTuple

import torch
from llvmlite import binding, ir

LANES = 32  # several of a CPU's vectors, whose long chains of dependent instructions then overlap
_INT32, _INT64, _FLOAT = ir.IntType(32), ir.IntType(64), ir.FloatType()
_IN_MEMORY = {torch.float16: ir.HalfType(), torch.float32: _FLOAT, torch.float64: ir.DoubleType()}


def _vector(element: ir.Type, lanes: int) -> ir.Type:
    return element if lanes == 1 else ir.VectorType(element, lanes)


class Value:
    """A number, or a vector of them, in a function that is being written. Each operator emits an instruction.

    Nothing is fused or reordered, so every CPU computes the same bits.
    """

    def __init__(self, builder: ir.IRBuilder, value: ir.Value) -> None:
        self.builder, self.value = builder, value
        self.lanes, self.element = getattr(value.type, "count", 1), getattr(value.type, "element", value.type)
        self.is_float = not isinstance(self.element, ir.IntType)

    def _spread(self, lanes: int) -> ir.Value:
        if self.lanes == lanes:
            return self.value
        vector = self.builder.insert_element(_vector(self.element, lanes)(None), self.value, _INT32(0))
        return self.builder.shuffle_vector(vector, vector, _vector(_INT32, lanes)(None))

    def _pair(self, other: "Value | float") -> tuple[ir.Value, ir.Value]:
        if not isinstance(other, Value):
            return self.value, self.value.type(other)
        lanes = max(self.lanes, other.lanes)
        return self._spread(lanes), other._spread(lanes)

    def _binary(self, on_floats: str, on_integers: str, other: "Value | float") -> "Value":
        emit = getattr(self.builder, on_floats if self.is_float else on_integers)
        return Value(self.builder, emit(*self._pair(other)))

    def _compare(self, operator: str, other: "Value | float") -> "Value":
        emit = self.builder.fcmp_ordered if self.is_float else self.builder.icmp_signed
        return Value(self.builder, emit(operator, *self._pair(other)))

    def _intrinsic(self, name: str) -> "Value":
        name = f"llvm.{name}.f32" if self.lanes == 1 else f"llvm.{name}.v{self.lanes}f32"
        module, signature = self.builder.module, ir.FunctionType(self.value.type, [self.value.type])
        function = module.globals.get(name) or ir.Function(module, signature, name)
        return Value(self.builder, self.builder.call(function, [self.value]))

    def cast(self, instruction: str, element: ir.Type) -> "Value":
        return Value(self.builder, getattr(self.builder, instruction)(self.value, _vector(element, self.lanes)))

    __add__ = partialmethod(_binary, "fadd", "add")
    __sub__ = partialmethod(_binary, "fsub", "sub")
    __mul__ = partialmethod(_binary, "fmul", "mul")
    __truediv__ = partialmethod(_binary, "fdiv", "sdiv")
    __and__ = partialmethod(_binary, "", "and_")
    __or__ = partialmethod(_binary, "", "or_")
    __lshift__ = partialmethod(_binary, "", "shl")
    __rshift__ = partialmethod(_binary, "", "ashr")
    __lt__ = partialmethod(_compare, "<")
    __le__ = partialmethod(_compare, "<=")
    __gt__ = partialmethod(_compare, ">")
    equals = partialmethod(_compare, "==")
    abs = partialmethod(_intrinsic, "fabs")
    sqrt = partialmethod(_intrinsic, "sqrt")
    bits = partialmethod(cast, "bitcast", _INT32)
    from_bits = partialmethod(cast, "bitcast", _FLOAT)
    to_int = partialmethod(cast, "fptosi", _INT32)
    to_float = partialmethod(cast, "sitofp", _FLOAT)
    to_double = partialmethod(cast, "fpext", ir.DoubleType())
    low_bits = partialmethod(cast, "trunc", _INT32)

    def through_fp16(self) -> "Value":
        return self.cast("fptrunc", ir.HalfType()).cast("fpext", _FLOAT)

    def where(self, condition: "Value", otherwise: "Value | float") -> "Value":
        return Value(self.builder, self.builder.select(condition.value, *self._pair(otherwise)))

    def at_least(self, other: "Value | float") -> "Value":
        return self.where(self > other, other)

    def at_most(self, other: "Value | float") -> "Value":
        return self.where(self < other, other)


class Index(NamedTuple):
    """`lanes` neighbouring elements of any array, which is given by its address."""

    start: Value
    lanes: int = 1

    def positions(self) -> Value:
        steps = _vector(_INT32, self.lanes)(list(range(self.lanes)) if self.lanes > 1 else 0)
        return Value(self.start.builder, steps) + self.start.low_bits()

    def _pointer(self, address: Value, dtype: torch.dtype) -> tuple[ir.Value, ir.Type]:
        element = _IN_MEMORY.get(dtype) or ir.IntType(8 * dtype.itemsize)
        address += self.start * dtype.itemsize
        return address.builder.inttoptr(address.value, _vector(element, self.lanes).as_pointer()), element

    def load(self, address: Value, dtype: torch.dtype) -> Value:
        """Return the elements, widened to 32 bits if they have fewer."""
        value = Value(address.builder, address.builder.load(self._pointer(address, dtype)[0], align=1))
        if dtype == torch.bfloat16:
            return (value.cast("zext", _INT32) << 16).from_bits()
        if dtype == torch.float16:
            return value.cast("fpext", _FLOAT)
        return value if dtype.itemsize >= 4 else value.cast("sext" if dtype.is_signed else "zext", _INT32)

    def store(self, address: Value, dtype: torch.dtype, value: Value) -> None:
        """Write the elements. Towards bf16 and the integers, this drops the bits that do not fit."""
        pointer, element = self._pointer(address, dtype)
        value = value.bits() >> 16 if dtype == torch.bfloat16 else value
        narrow = value.cast("fptrunc" if value.is_float else "trunc", element)
        address.builder.store(narrow.value, pointer, align=1)


class Function:
    """A function of 64-bit integers. The body of each loop over `range` or `elements` runs to be written down."""

    def __init__(self, arguments: int) -> None:
        self._module = ir.Module()
        function = ir.Function(self._module, ir.FunctionType(ir.VoidType(), [_INT64] * arguments), "kernel")
        function.attributes.add("nounwind")
        self._builder = ir.IRBuilder(function.append_basic_block())
        self.arguments = [Value(self._builder, argument) for argument in function.args]

    def range(self, start: Value, stop: Value, stride: int = 1) -> Iterator[Value]:
        builder, before = self._builder, self._builder.block
        test, body, after = (builder.append_basic_block() for _ in range(3))
        builder.branch(test)
        builder.position_at_end(test)
        counter = Value(builder, builder.phi(_INT64))
        counter.value.add_incoming(start.value, before)
        builder.cbranch((counter < stop).value, body, after)
        builder.position_at_end(body)
        yield counter
        counter.value.add_incoming((counter + stride).value, builder.block)
        builder.branch(test)
        builder.position_at_end(after)

    def elements(self, start: Value, stop: Value) -> Iterator[Index]:
        """Go through the elements by whole vectors, and through the rest one by one."""
        for begin, end, lanes in _loops(start, stop):
            yield from (Index(first, lanes) for first in self.range(begin, end, lanes))

    def reduce(
        self, start: Value, stop: Value, term: Callable[[Index], Value], combine: Callable[[Value, Value], Value]
    ) -> Value:
        """Combine zero and the fp32 `term` of every element."""
        builder, totals = self._builder, []
        for begin, end, lanes in _loops(start, stop):
            before = builder.block
            for first in self.range(begin, end, lanes):
                with builder.goto_block(first.value.parent):  # the total is carried beside the counter
                    builder.position_before(first.value)
                    total = Value(builder, builder.phi(_vector(_FLOAT, lanes)))
                total.value.add_incoming(total.value.type(None), before)
                total.value.add_incoming(combine(total, term(Index(first, lanes))).value, builder.block)
            totals.append(total)
        vector, rest = totals
        for bit in range(LANES.bit_length() - 1):
            partners = _vector(_INT32, LANES)([lane ^ (1 << bit) for lane in range(LANES)])
            vector = combine(vector, Value(builder, builder.shuffle_vector(vector.value, vector.value, partners)))
        return combine(Value(builder, builder.extract_element(vector.value, _INT32(0))), rest)

    def compile(self) -> Callable[..., None]:
        """Return the function in machine code. A call of it releases the GIL."""
        self._builder.ret_void()
        binding.initialize_native_target()
        binding.initialize_native_asmprinter()
        source, triple = str(self._module), binding.get_process_triple()
        cpu, features = binding.get_host_cpu_name(), binding.get_host_cpu_features().flatten()
        if " half" in source and "+f16c" not in features and not triple.startswith(("aarch64", "arm64")):
            raise NotImplementedError("this CPU has no instructions that convert fp16")
        machine = binding.Target.from_triple(triple).create_target_machine(cpu, features, jit=True)
        key = repr((source, triple, cpu, features, binding.llvm_version_info))
        code = _cached(key, lambda: machine.emit_object(binding.parse_assembly(source)))
        engine = binding.create_mcjit_compiler(binding.parse_assembly(""), machine)
        engine.add_object_file(binding.ObjectFileRef.from_data(code))
        engine.finalize_object()
        signature = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * len(self.arguments))
        compiled: Any = signature(engine.get_function_address("kernel"))
        compiled.engine = engine  # which owns the code
        return compiled


def _loops(start: Value, stop: Value) -> list[tuple[Value, Value, int]]:
    middle = start + ((stop - start) & -LANES)
    return [(start, middle, LANES), (middle, stop, 1)]


def _cached(key: str, make: Callable[[], bytes]) -> bytes:
    """Keep machine code in the user's cache folder, if there is one. A digest in front of it reveals damage."""
    folder = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "prectrain")
    if not folder.is_absolute():
        return make()
    path = folder / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.kernel"
    with suppress(OSError):
        content = path.read_bytes()
        if hashlib.sha256(content[32:]).digest() == content[:32]:
            return content[32:]
    code = make()
    with suppress(OSError):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=folder, delete=False) as file:
            file.write(hashlib.sha256(code).digest() + code)
        os.replace(file.name, path)
    return code
