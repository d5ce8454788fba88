"""A thin layer over llvmlite's IR builder, in which a SIMD kernel reads like NumPy with loops."""

import ctypes
import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias

import llvmlite.binding as llvm
import numpy as np
from llvmlite import ir

from anypca._backends.cpu.kernels import InstructionSet
from anypca._backends.self_test import UnsupportedDeviceError

INT32, INT64 = ir.IntType(32), ir.IntType(64)
IR_TYPES = {
    "int16": ir.IntType(16),
    "int32": INT32,
    "int64": INT64,
    "float32": ir.FloatType(),
    "float64": ir.DoubleType(),
}


def _make_ir_binary_operator(integer_opcode: str, float_opcode: str = "") -> Callable[..., "Value"]:
    def emit_operation(self: "Value", other: Any) -> "Value":
        left, right = self.code.broadcast_operands(self, other)
        element_type = left.type.element if isinstance(left.type, ir.VectorType) else left.type
        opcode = integer_opcode if isinstance(element_type, ir.IntType) else float_opcode
        method, *predicate = opcode.split()
        return Value(self.code, getattr(self.code.builder, method)(*predicate, left, right))

    return emit_operation


class Value:
    """A scalar or a vector. A right operand that is a scalar or a Python number is broadcast."""

    def __init__(self, code: "CodeGenerator", value: Any) -> None:
        self.code, self.ir = code, value

    __add__, __sub__ = (
        _make_ir_binary_operator("add", "fadd"),
        _make_ir_binary_operator("sub", "fsub"),
    )
    __mul__, __truediv__ = (
        _make_ir_binary_operator("mul", "fmul"),
        _make_ir_binary_operator("", "fdiv"),
    )
    __floordiv__, __mod__ = _make_ir_binary_operator("udiv"), _make_ir_binary_operator("urem")
    __and__, __or__ = _make_ir_binary_operator("and_"), _make_ir_binary_operator("or_")
    __lshift__, __rshift__ = _make_ir_binary_operator("shl"), _make_ir_binary_operator("ashr")
    __lt__ = _make_ir_binary_operator("icmp_signed <", "fcmp_ordered <")
    __gt__ = _make_ir_binary_operator("icmp_signed >", "fcmp_ordered >")

    def to_float64(self) -> "Value":
        """Convert a vector of integers or of float32."""
        builder, vector_type = self.code.builder, self.ir.type
        convert = builder.sitofp if isinstance(vector_type.element, ir.IntType) else builder.fpext
        return Value(self.code, convert(self.ir, ir.VectorType(ir.DoubleType(), vector_type.count)))

    def bitcast(self, dtype: str, lanes: int) -> "Value":
        vector_type = ir.VectorType(IR_TYPES[dtype], lanes)
        return Value(self.code, self.code.builder.bitcast(self.ir, vector_type))

    def shuffle_lanes(self, other: "Value", indices: Sequence[int]) -> "Value":
        """Return the lanes at `indices` of the concatenation of this vector and `other`."""
        mask = ir.Constant(ir.VectorType(INT32, len(indices)), list(indices))
        return Value(self.code, self.code.builder.shuffle_vector(self.ir, other.ir, mask))


class Pointer:
    """Offsets count elements. Indexing loads or stores a whole vector, at any alignment."""

    def __init__(self, code: "CodeGenerator", address: Any, dtype: str) -> None:
        self._code, self._address, self._dtype = code, address, dtype
        self._intrinsic_suffix = f"v{code.lanes}{IR_TYPES[dtype].intrinsic_name}.p0"

    def __add__(self, offset: Value | int) -> "Pointer":
        address = self._code.builder.gep(self._address, [self._code.to_value(offset).ir])
        return Pointer(self._code, address, self._dtype)

    def __getitem__(self, offset: Value | int) -> Value:
        address = (self + offset)._to_vector_pointer()
        return Value(self._code, self._code.builder.load(address, align=4))

    def __setitem__(self, offset: Value | int, vector: Value) -> None:
        self._code.builder.store(vector.ir, (self + offset)._to_vector_pointer(), align=4)

    def load_scalar(self, offset: Value | int) -> Value:
        return Value(self._code, self._code.builder.load((self + offset)._address, align=4))

    def load_masked(self, mask: Value) -> Value:
        """Lanes outside `mask` are zero, and their memory is not accessed."""
        zeros = self._code.zeros(self._dtype).ir
        name, address = f"llvm.masked.load.{self._intrinsic_suffix}", self._to_vector_pointer()
        return self._code.call_intrinsic(name, zeros.type, address, INT32(4), mask.ir, zeros)

    def store_prefix(self, count: Value, vector: Value) -> None:
        """Store up to `count` lanes. Whole vectors avoid the masked store, which is slow on AMD."""
        code, name = self._code, f"llvm.masked.store.{self._intrinsic_suffix}"
        with code.builder.if_else((count < code.lanes).ir) as (if_partial, if_whole):
            with if_partial:
                mask, address = code.make_prefix_mask(count).ir, self._to_vector_pointer()
                code.call_intrinsic(name, ir.VoidType(), vector.ir, address, INT32(4), mask)
            with if_whole:
                self[0] = vector

    def prefetch(self) -> None:
        """Prefetch into the L2 cache. An invalid address is ignored."""
        address = self._code.builder.bitcast(self._address, ir.IntType(8).as_pointer())
        options = INT32(0), INT32(2), INT32(1)  # for reading, locality 2, data cache
        self._code.call_intrinsic("llvm.prefetch.p0", ir.VoidType(), address, *options)

    def _to_vector_pointer(self) -> Any:
        vector_type = ir.VectorType(IR_TYPES[self._dtype], self._code.lanes)
        return self._code.builder.bitcast(self._address, vector_type.as_pointer())


# The annotations of a kernel's array parameters, and their dtypes.
Float32Ptr: TypeAlias = Pointer
Float64Ptr: TypeAlias = Pointer
Int32Ptr: TypeAlias = Pointer
Int64Ptr: TypeAlias = Pointer
POINTER_DTYPES = {f"{dtype.title()}Ptr": dtype for dtype in IR_TYPES}


class CodeGenerator:
    """Emits the body of one function."""

    def __init__(self, function: Any, isa: InstructionSet) -> None:
        self.isa, self.lanes = isa, isa.lanes
        self.builder = ir.IRBuilder(function.append_basic_block())

    @contextmanager
    def emit_loop(
        self, start: Value | int, stop: Value | int, step: int, initial: Sequence[Value] = ()
    ) -> Iterator[tuple[Value, list[Value]]]:
        """Yield the index and the loop-carried values, which the `with` body updates in place.

        The body runs at least once. The values start as `initial`, and stay in registers.
        """
        builder, preheader = self.builder, self.builder.block
        header, exit_block = builder.append_basic_block(), builder.append_basic_block()
        builder.branch(header)
        builder.position_at_end(header)
        first_values = [self.to_value(start), *initial]
        phis = [Value(self, builder.phi(value.ir.type)) for value in first_values]
        index, *values = phis
        yield index, values
        next_index = index + step
        for phi, first, updated in zip(phis, first_values, [next_index, *values], strict=True):
            phi.ir.add_incoming(first.ir, preheader)
            phi.ir.add_incoming(updated.ir, builder.block)
        builder.cbranch((next_index < stop).ir, header, exit_block)
        builder.position_at_end(exit_block)

    def range(self, start: Value | int, stop: Value | int, step: int = 1) -> Iterator[Value]:
        """For a `for` statement, whose body is emitted once and runs at least once."""
        with self.emit_loop(start, stop, step) as (index, _):
            yield index

    def emit_switch(self, value: Value, cases: Sequence[int]) -> Iterator[int]:
        """For a `for` statement, whose body is emitted for each case and runs for `value`'s."""
        for case in cases:
            with self.builder.if_then(self.builder.icmp_signed("==", value.ir, INT64(case))):
                yield case

    def to_value(self, integer: Value | int) -> Value:
        return integer if isinstance(integer, Value) else Value(self, INT64(integer))

    def to_float32_pointer(self, address: Value) -> Pointer:
        pointer = self.builder.inttoptr(address.ir, ir.FloatType().as_pointer())
        return Pointer(self, pointer, "float32")

    def zeros(self, dtype: str = "float32") -> Value:
        return Value(self, ir.Constant(ir.VectorType(IR_TYPES[dtype], self.lanes), None))

    def broadcast(self, scalar: Value) -> Value:
        zeros = ir.Constant(ir.VectorType(scalar.ir.type, self.lanes), None)
        vector = Value(self, self.builder.insert_element(zeros, scalar.ir, INT32(0)))
        return vector.shuffle_lanes(vector, [0] * self.lanes)

    def make_prefix_mask(self, count: Value) -> Value:
        """Return a mask of the first `count` lanes. `count` may be negative or too large."""
        lane_indices = ir.Constant(ir.VectorType(INT32, self.lanes), list(range(self.lanes)))
        return Value(self, lane_indices) < Value(self, self.builder.trunc(count.ir, INT32))

    def broadcast_operands(self, left: Value, right: Any) -> tuple[Any, Any]:
        """Return the IR values of `left`, and of `right` broadcast to `left`'s type."""
        if isinstance(right, Value):
            return left.ir, (right if left.ir.type == right.ir.type else self.broadcast(right)).ir
        return left.ir, ir.Constant(left.ir.type, right)

    def where(self, condition: Value, left: Value, right: Any) -> Value:
        return Value(self, self.builder.select(condition.ir, *self.broadcast_operands(left, right)))

    def minimum(self, left: Value, right: Any) -> Value:
        return self.where(left < right, left, right)

    def maximum(self, left: Value, right: Any) -> Value:
        return self.where(left > right, left, right)

    def sqrt(self, vector: Value) -> Value:
        return self._call_math_intrinsic("sqrt", vector)

    def fma(self, left: Value, right: Value, addend: Value) -> Value:
        return self._call_math_intrinsic("fma", left, right, addend)

    def add_pair_products(self, sums: Value, left: Value, right: Value) -> Value:
        """Add the dot products of the int16 pairs in the operands' 32-bit lanes to `sums`."""
        if self.isa.has_vnni:
            name = "llvm.x86.avx512.vpdpwssd.512"
            return self.call_intrinsic(name, sums.ir.type, sums.ir, left.ir, right.ir)
        operands = (operand.bitcast("int16", 2 * self.lanes).ir for operand in (left, right))
        return sums + self.call_intrinsic("llvm.x86.avx2.pmadd.wd", sums.ir.type, *operands)

    def call_intrinsic(self, name: str, return_type: Any, *arguments: Any) -> Value:
        module = self.builder.module
        function_type = ir.FunctionType(return_type, [argument.type for argument in arguments])
        function = module.globals.get(name) or ir.Function(module, function_type, name)
        return Value(self, self.builder.call(function, arguments))

    def _call_math_intrinsic(self, name: str, *vectors: Value) -> Value:
        vector_type = vectors[0].ir.type
        name = f"llvm.{name}.v{vector_type.count}{vector_type.element.intrinsic_name}"
        return self.call_intrinsic(name, vector_type, *(vector.ir for vector in vectors))


class CompiledKernel:
    """The machine code of `emit_body(code, *parameters)`, called with NumPy arrays and integers.

    A parameter whose annotation is in POINTER_DTYPES is an array, and any other is an integer.
    """

    def __init__(self, emit_body: Callable[..., None], isa: InstructionSet) -> None:
        try:
            llvm.check_jit_execution()  # LLVM itself would report nothing, and the call would crash
        except OSError:
            message = "this process may not allocate executable memory"
            raise UnsupportedDeviceError(message) from None
        _, *parameters = inspect.signature(emit_body).parameters.values()
        dtypes = [POINTER_DTYPES.get(parameter.annotation) for parameter in parameters]
        ir_types = [IR_TYPES[dtype].as_pointer() if dtype else INT64 for dtype in dtypes]
        module = ir.Module()
        function = ir.Function(module, ir.FunctionType(ir.VoidType(), ir_types), "kernel")
        code = CodeGenerator(function, isa)
        arguments = [
            Pointer(code, argument, dtype) if dtype else Value(code, argument)
            for argument, dtype in zip(function.args, dtypes, strict=True)
        ]
        emit_body(code, *arguments)
        code.builder.ret_void()

        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        self._source = str(module)
        target = llvm.Target.from_triple(llvm.get_process_triple())
        self._machine = target.create_target_machine(isa.cpu, isa.features, opt=2, jit=True)
        self._engine = llvm.create_mcjit_compiler(self._parse_source(), self._machine)
        self._engine.finalize_object()
        signature = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * len(parameters))
        self._function = signature(self._engine.get_function_address("kernel"))

    def __call__(self, *arguments: np.ndarray | int) -> None:
        """The GIL is released during the call."""
        self._function(*(a.ctypes.data if isinstance(a, np.ndarray) else a for a in arguments))

    def emit_assembly(self) -> str:
        return str(self._machine.emit_assembly(self._parse_source()))

    def _parse_source(self) -> Any:
        # LLVM's global context is not thread-safe, and another library may be using it.
        module = llvm.parse_assembly(self._source, llvm.create_context())
        module.verify()
        return module
