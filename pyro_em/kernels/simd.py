"""Explicit vectors of float64 for Numba.

LLVM will vectorise a plain loop, but it will not keep a tile of a matrix product in registers, nor vectorise `exp`.
A `Vector` here is any number of lanes; LLVM splits it over as many registers as it takes.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

from llvmlite import binding, ir
from numba import types
from numba.extending import intrinsic, models, overload, register_model
from numpy.polynomial import chebyshev

LANES = 8 if binding.get_host_cpu_features().get("avx512f") else 4
_DOUBLE, _INT = ir.DoubleType(), ir.IntType(32)
_CONTRACT = ("contract",)


class Vector(types.Type):
    """The Numba type of a vector."""

    def __init__(self, lanes: int) -> None:
        self.lanes = lanes
        super().__init__(name=f"Vector({lanes})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Vector) -> None:
        super().__init__(manager, kind, ir.VectorType(_DOUBLE, kind.lanes))


def _pointer(context: Any, builder: Any, kind: Any, array: Any, offset: Any, vector: Any) -> Any:
    data = context.make_array(kind)(context, builder, array).data
    return builder.bitcast(builder.gep(data, [offset]), vector.as_pointer())


def _splat(builder: Any, value: Any, vector: Any) -> Any:
    if isinstance(value.type, ir.VectorType):
        return value
    first = builder.insert_element(ir.Constant(vector, None), value, _INT(0))
    return builder.shuffle_vector(first, first, ir.Constant(ir.VectorType(_INT, vector.count), None))


def _constant(vector: Any, value: float) -> Any:
    return ir.Constant(vector, [value] * vector.count)


@intrinsic(prefer_literal=True)
def load(_: Any, array: Any, offset: Any, lanes: Any) -> Any:
    """The `lanes` values from a flat offset into a contiguous array."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vector = context.get_value_type(signature.return_type)
        return builder.load(_pointer(context, builder, array, args[0], args[1], vector), align=8)

    return Vector(lanes.literal_value)(array, types.intp, lanes), emit


@intrinsic
def store(_: Any, array: Any, offset: Any, value: Any) -> Any:
    """Write a vector at a flat offset."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.store(args[2], _pointer(context, builder, array, args[0], args[1], args[2].type), align=8)

    return types.void(array, types.intp, value), emit


@intrinsic(prefer_literal=True)
def full(_: Any, value: Any, lanes: Any) -> Any:
    """One number in every lane."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _splat(builder, args[0], context.get_value_type(signature.return_type))

    return Vector(lanes.literal_value)(types.float64, lanes), emit


def _lanewise(build: Callable[[Any, Any, Any], Any]) -> Any:
    """An intrinsic of a vector and a vector or number."""

    @intrinsic
    def function(_: Any, left: Any, right: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            return build(builder, args[0], _splat(builder, args[1], args[0].type))

        return left(left, right if isinstance(right, Vector) else types.float64), emit

    return function


def _define(symbol: Callable, instruction: str) -> None:
    function = _lanewise(lambda builder, a, b: getattr(builder, instruction)(a, b, flags=_CONTRACT))

    @overload(symbol)
    def _(left: Any, right: Any) -> Any:
        def apply(left: Any, right: Any) -> Any:
            return function(left, right)

        return apply if isinstance(left, Vector) else None


_define(operator.add, "fadd")
_define(operator.sub, "fsub")
_define(operator.mul, "fmul")
_define(operator.truediv, "fdiv")
maximum = _lanewise(lambda builder, a, b: builder.select(builder.fcmp_ordered(">", a, b), a, b))
minimum = _lanewise(lambda builder, a, b: builder.select(builder.fcmp_ordered(">", a, b), b, a))


@intrinsic
def choose(_: Any, sign: Any, positive: Any, other: Any) -> Any:
    """In each lane, `positive` if `sign` is above 0, and `other` if not."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.select(builder.fcmp_ordered(">", args[0], _constant(args[0].type, 0.0)), args[1], args[2])

    return sign(sign, sign, sign), emit


@intrinsic
def transpose(_: Any, source: Any, start: Any, stride: Any, target: Any, place: Any, step: Any) -> Any:
    """Copy a square of LANES × LANES between two arrays, turned over. Its lines lie `stride` and `step` apart."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        def line(kind: Any, array: Any, first: Any, gap: Any, number: int) -> Any:
            offset = builder.add(first, builder.mul(gap, gap.type(number)))
            return _pointer(context, builder, kind, array, offset, ir.VectorType(_DOUBLE, LANES))

        lines = [builder.load(line(source, args[0], args[1], args[2], number), align=8) for number in range(LANES)]
        half = LANES // 2
        masks = [[lane // 2 + side * half + lane % 2 * LANES for lane in range(LANES)] for side in (0, 1)]
        for _ in range(half.bit_length()):  # each round interleaves the first half of the lines with the second
            pairs = zip(lines[:half], lines[half:], strict=True)
            lines = [builder.shuffle_vector(a, b, ir.VectorType(_INT, LANES)(mask)) for a, b in pairs for mask in masks]
        for number, values in enumerate(lines):
            builder.store(values, line(target, args[3], args[4], args[5], number), align=8)

    return types.void(source, types.intp, types.intp, target, types.intp, types.intp), emit


@intrinsic
def totals(_: Any, a: Any, b: Any, c: Any, d: Any) -> Any:
    """The sums of the lanes of four vectors of LANES, as one vector. Together they take a third of the shuffles."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        def folded(left: Any, right: Any, run: int, lanes: int) -> Any:
            """Add each run of lanes to the next, taking runs from the two vectors in turn."""
            firsts = [lane - (odd := lane // run % 2) * run + odd * LANES for lane in range(lanes)]
            masks = (ir.VectorType(_INT, lanes)([lane + shift for lane in firsts]) for shift in (0, run))
            return builder.fadd(*(builder.shuffle_vector(left, right, mask) for mask in masks))

        four = folded(folded(args[0], args[1], 1, LANES), folded(args[2], args[3], 1, LANES), 2, LANES)
        return four if LANES == 4 else folded(four, four, 4, 4)

    return Vector(4)(a, b, c, d), emit


def _exp_series() -> list[float]:
    """Taylor's series for |x| ≤ log(2) / 2, with its highest terms folded into Chebyshev's: degree 11, not 13."""
    half = math.log(2) / 2
    series = [half**n / math.factorial(n) for n in range(16)]
    for degree in range(15, 11, -1):
        wave = chebyshev.cheb2poly([0] * degree + [1])
        series = [term - series[-1] * part / wave[-1] for term, part in zip(series[:-1], wave, strict=False)]
    return [float(term) / half**n for n, term in enumerate(series)]


def _polynomial(builder: Any, x: Any, coefficients: list[float]) -> Any:
    """Estrin's scheme, whose chains of dependent operations are short."""
    terms = [_constant(x.type, coefficient) for coefficient in coefficients]
    while len(terms) > 1:
        highs = [builder.fmul(high, x, flags=_CONTRACT) for high in terms[1::2]]
        pairs = [builder.fadd(low, high, flags=_CONTRACT) for low, high in zip(terms[::2], highs, strict=False)]
        terms, x = pairs + terms[2 * len(pairs) :], builder.fmul(x, x)
    return terms[0]


@intrinsic
def exp(_: Any, value: Any) -> Any:
    """e^x for x ≤ 0, to rounding. Below -600 it is 0, which keeps slow subnormal numbers out of later products."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        x, vector = args[0], args[0].type
        whole = ir.VectorType(ir.IntType(64), vector.count)
        magic = _constant(vector, 1.5 * 2.0**52)  # adding it rounds to an integer, left in the low bits
        shifted = builder.fadd(
            builder.fmul(x, _constant(vector, 1 / math.log(2)), flags=_CONTRACT), magic, flags=_CONTRACT
        )
        rest = builder.fmul(builder.fsub(shifted, magic), _constant(vector, math.log(2)), flags=_CONTRACT)
        series = _polynomial(builder, builder.fsub(x, rest, flags=_CONTRACT), _exp_series())
        power = builder.shl(builder.bitcast(shifted, whole), _constant(whole, 52))
        result = builder.bitcast(builder.add(builder.bitcast(series, whole), power), vector)
        return builder.select(builder.fcmp_ordered("<", x, _constant(vector, -600.0)), _constant(vector, 0.0), result)

    return value(value), emit


@intrinsic
def log(_: Any, value: Any) -> Any:
    """The logarithm of normal positive numbers, to rounding."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vector = args[0].type
        whole = ir.VectorType(ir.IntType(64), vector.count)
        bits = builder.bitcast(args[0], whole)
        # x = 2^power · m with m in [1/√2, √2), and log m = 2 atanh((m − 1) / (m + 1)).
        power = builder.ashr(builder.sub(bits, _constant(whole, 0x3FE6A09E667F3BCD)), _constant(whole, 52))
        m = builder.bitcast(builder.sub(bits, builder.shl(power, _constant(whole, 52))), vector)
        s = builder.fdiv(builder.fsub(m, _constant(vector, 1.0)), builder.fadd(m, _constant(vector, 1.0)))
        series = builder.fmul(s, _polynomial(builder, builder.fmul(s, s), [2 / (2 * n + 1) for n in range(10)]))
        count = builder.sitofp(builder.trunc(power, ir.VectorType(_INT, vector.count)), vector)
        return builder.fadd(builder.fmul(count, _constant(vector, math.log(2))), series)

    return value(value), emit
