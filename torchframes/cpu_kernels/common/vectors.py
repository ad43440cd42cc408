"""SIMD vectors for Numba kernels. A *lane* is one element of a vector.

LLVM maps a vector of any length to the registers of the CPU. We do not rely on its loop vectoriser,
which takes the lane count from the widest type in a loop and cannot keep sums in registers from row
to row.

Vectors take `+ - * / & | ^ >>` and comparisons, with a vector of the same type or a scalar on the
right. Unlike Numba's scalars they keep their dtype, and integers wrap.
"""

import operator
from collections.abc import Callable
from typing import Any, TypeAlias

from llvmlite import ir
from numba import extending
from numba.core import cgutils, types
from numba.core.types.misc import VarArg
from numba.core.typing.templates import AbstractTemplate, infer_global

Number: TypeAlias = Any  # a Numba number type, such as `types.uint8`


class VectorType(types.Type):
    def __init__(self, dtype: Number, lanes: int) -> None:
        self.dtype = dtype
        self.lanes = lanes
        super().__init__(f"{dtype}x{lanes}")


@extending.register_model(VectorType)
class _VectorModel(extending.models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, vector: VectorType) -> None:
        element = ir.IntType(1)
        if vector.dtype != types.boolean:
            element = manager.lookup(vector.dtype).get_value_type()
        super().__init__(manager, vector, ir.VectorType(element, vector.lanes))


class Emitter:
    """Writes the LLVM instructions of one primitive."""

    def __init__(self, context: Any, builder: Any, signature: Any, values: Any) -> None:
        self.context = context
        self.builder = builder
        self.types = signature.args
        self.values = values
        self.result = signature.return_type

    def llvm(self, numba_type: Any) -> Any:
        return self.context.get_value_type(numba_type)

    def argument(self, index: int, wanted: Any) -> Any:
        """An argument as the type `wanted`. A scalar fills every lane of a vector."""
        value, given = self.values[index], self.types[index]
        if given == wanted:
            return value
        if not isinstance(wanted, VectorType):
            return self.context.cast(self.builder, value, given, wanted)
        empty = self.llvm(wanted)(None)
        scalar = self.argument(index, wanted.dtype)
        first = self.builder.insert_element(empty, scalar, cgutils.int32_t(0))
        return self.shuffle(first, [0] * wanted.lanes)

    def shuffle(self, vector: Any, lanes: list[int]) -> Any:
        order = ir.VectorType(cgutils.int32_t, len(lanes))(lanes)
        return self.builder.shuffle_vector(vector, vector, order)

    def arithmetic(self, name: str, dtype: Number, left: Any, right: Any) -> Any:
        builder, floating = self.builder, isinstance(dtype, types.Float)
        if name in ("add", "sub", "mul", "div"):
            return getattr(builder, "f" + name if floating else name)(left, right)
        if name in ("min", "max"):
            less = self.arithmetic("<", dtype, left, right)
            return builder.select(less, *((left, right) if name == "min" else (right, left)))
        if name in ("and_", "or_", "xor"):
            return getattr(builder, name)(left, right)
        if name == ">>":
            return (builder.ashr if dtype.signed else builder.lshr)(left, right)
        if floating:
            compare = builder.fcmp_unordered if name == "!=" else builder.fcmp_ordered
        else:
            compare = builder.icmp_signed if dtype.signed else builder.icmp_unsigned
        return compare(name, left, right)

    def convert(self, vector: Any, source: Number, target: Number) -> Any:
        from_float, to_float = isinstance(source, types.Float), isinstance(target, types.Float)
        if from_float and to_float:
            name = "fpext" if target.bitwidth > source.bitwidth else "fptrunc"
        elif from_float:
            name = "fptosi" if target.signed else "fptoui"
        elif source == types.boolean:
            name = "uitofp" if to_float else "zext"
        elif to_float:
            name = "sitofp" if source.signed else "uitofp"
        elif target.bitwidth > source.bitwidth:
            name = "sext" if source.signed else "zext"
        else:
            name = "trunc"
        wanted = ir.VectorType(self.llvm(target), vector.type.count)
        return vector if wanted == vector.type else getattr(self.builder, name)(vector, wanted)


Emit: TypeAlias = Callable[[Emitter], Any]


def primitive(define: Callable[..., tuple[Any, Emit]]) -> Callable[..., Any]:
    """Make a kernel function from LLVM instructions.

    `define` gets the arguments' Numba types, and returns the result's type and a function that
    writes the instructions.
    """

    def stub(*args: Any) -> Any:
        raise TypeError(f"{define.__name__} can only be called from a compiled kernel")

    _register(stub, define, VarArg(types.Any))
    return stub


def _register(function: Any, define: Callable[..., Any], *pattern: Any) -> None:
    class Typing(AbstractTemplate):  # type: ignore[misc]
        key = function
        prefer_literal = True

        def generic(self, args: Any, keywords: Any) -> Any:
            definition = define(*args)
            return definition and definition[0](*args)

    infer_global(function, types.Function(Typing))

    @extending.lower_builtin(function, *pattern)
    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        _, emit = define(*signature.args)
        result = emit(Emitter(context, builder, signature, values))
        return context.get_dummy_value() if signature.return_type == types.none else result


def _binary(name: str) -> Callable[..., Any]:
    def define(left: Any, right: Any) -> tuple[Any, Emit] | None:
        if not isinstance(left, VectorType) or (isinstance(right, VectorType) and right != left):
            return None
        compares = name in ("==", "!=", "<", ">", "<=", ">=")
        result = VectorType(types.boolean, left.lanes) if compares else left
        return result, lambda e: e.arithmetic(name, left.dtype, e.values[0], e.argument(1, left))

    return define


for _name, *_operators in (
    ("add", operator.add, operator.iadd),
    ("sub", operator.sub, operator.isub),
    ("mul", operator.mul),
    ("div", operator.truediv),  # of floats
    ("and_", operator.and_),
    ("or_", operator.or_),
    ("xor", operator.xor),
    (">>", operator.rshift),
    ("==", operator.eq),
    ("!=", operator.ne),
    ("<", operator.lt),
    (">", operator.gt),
    ("<=", operator.le),
    (">=", operator.ge),
):
    for _operator in _operators:
        _register(_operator, _binary(_name), VectorType, types.Any)

minimum = primitive(_binary("min"))
maximum = primitive(_binary("max"))


def _across_lanes(name: str) -> Callable[..., tuple[Any, Emit]]:
    """Reduce a power of two of lanes by halves, so that every CPU rounds in the same order."""

    def define(vector: VectorType) -> tuple[Any, Emit]:
        def emit(e: Emitter) -> Any:
            value = e.values[0]
            while half := value.type.count // 2:
                left, right = (e.shuffle(value, list(range(i, i + half))) for i in (0, half))
                value = e.arithmetic(name, vector.dtype, left, right)
            return e.builder.extract_element(value, cgutils.int32_t(0))

        return vector.dtype, emit

    return define


lane_sum = primitive(_across_lanes("add"))
lane_min = primitive(_across_lanes("min"))
lane_max = primitive(_across_lanes("max"))


@primitive
def lane_bits(flags: VectorType) -> tuple[Any, Emit]:
    """Up to 64 bools as the bits of an int64, with lane 0 lowest."""

    def emit(e: Emitter) -> Any:
        packed = e.builder.bitcast(e.values[0], ir.IntType(flags.lanes))
        return e.builder.zext(packed, e.llvm(types.int64))

    return types.int64, emit


@primitive
def bit_count(bits: Any) -> tuple[Any, Emit]:
    return types.int64, lambda e: e.builder.ctpop(e.argument(0, types.int64))


@primitive
def lowest_bit(bits: Any) -> tuple[Any, Emit]:
    """The position of the lowest bit that is set. There must be one."""
    return types.int64, lambda e: e.builder.cttz(e.argument(0, types.int64), cgutils.true_bit)


@primitive
def full(value: Any, dtype: Any, lanes: Any) -> tuple[Any, Emit]:
    result = VectorType(dtype.instance_type, lanes.literal_value)
    return result, lambda e: e.argument(0, result)


@primitive
def lane_numbers(lanes: Any, step: Any) -> tuple[Any, Emit]:
    """Int32 lanes that hold their own index, in every `step`-th lane; the others hold 2**30."""
    result = VectorType(types.int32, lanes.literal_value)
    numbers = [2**30 if i % step.literal_value else i for i in range(result.lanes)]
    return result, lambda e: e.llvm(result)(numbers)


@primitive
def repeat(vector: VectorType, times: Any) -> tuple[Any, Emit]:
    """Each lane `times` times in a row."""
    lanes = [lane for lane in range(vector.lanes) for _ in range(times.literal_value)]
    return VectorType(vector.dtype, len(lanes)), lambda e: e.shuffle(e.values[0], lanes)


@primitive
def where(condition: VectorType, chosen: VectorType, otherwise: Any) -> tuple[Any, Emit]:
    return chosen, lambda e: e.builder.select(e.values[0], e.values[1], e.argument(2, chosen))


@primitive
def convert(vector: VectorType, dtype: Any) -> tuple[Any, Emit]:
    result = VectorType(dtype.instance_type, vector.lanes)
    return result, lambda e: e.convert(e.values[0], vector.dtype, result.dtype)


def _float_intrinsic(e: Emitter, name: str, operands: list[Any]) -> Any:
    vector = e.llvm(e.result)
    name = f"llvm.{name}.v{e.result.lanes}f{e.result.dtype.bitwidth}"
    signature = ir.FunctionType(vector, [vector] * len(operands))
    function = cgutils.get_or_insert_function(e.builder.module, signature, name)
    return e.builder.call(function, operands)


@primitive
def floor(vector: VectorType) -> tuple[Any, Emit]:
    return vector, lambda e: _float_intrinsic(e, "floor", [e.values[0]])


@primitive
def square_root(vector: VectorType) -> tuple[Any, Emit]:
    return vector, lambda e: _float_intrinsic(e, "sqrt", [e.values[0]])


@primitive
def multiply_add(left: VectorType, right: Any, addend: VectorType) -> tuple[Any, Emit]:
    """`left * right + addend`, rounded once."""

    def emit(e: Emitter) -> Any:
        operands = [e.argument(index, left) for index in range(3)]
        if not isinstance(left.dtype, types.Float):
            return e.builder.add(e.builder.mul(*operands[:2]), operands[2])
        return _float_intrinsic(e, "fma", operands)

    return left, emit
