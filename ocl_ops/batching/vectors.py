"""Two steps of resizing that Numba does not vectorise by itself, as portable LLVM vectors.

Weights are float32, other arrays uint8 and contiguous. Positions are flat, and nothing here checks
bounds. Numba's disk cache does not watch this file: after a change, delete `__pycache__`.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

BLEND = 32
TILE = 16


@intrinsic  # type: ignore[untyped-decorator]
def blend(_: Any, out: Any, to: Any, source: Any, at: Any, stride: Any, weights: Any) -> Any:
    """Set BLEND bytes of `out` to the sum of weights[t] times those at `at + t * stride`."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        out, source, weights = _arrays(context, builder, signature, values, (0, 2, 5))
        floats, lanes = ir.VectorType(ir.FloatType(), BLEND), ir.VectorType(ir.IntType(32), BLEND)
        total = cgutils.alloca_once(builder, floats)
        builder.store(floats([0.5] * BLEND), total)  # So that truncating rounds.
        with cgutils.for_range(builder, weights.nitems) as tap:
            position = builder.add(values[3], builder.mul(tap.index, values[4]))
            pixels = builder.load(_bytes_at(builder, source, position, BLEND), align=1)
            weight = builder.load(builder.gep(weights.data, [tap.index]))
            first_lane = builder.insert_element(floats(None), weight, ir.IntType(32)(0))
            share = builder.shuffle_vector(first_lane, first_lane, lanes(None))
            term = builder.fmul(builder.uitofp(pixels, floats), share, flags=["contract"])
            builder.store(builder.fadd(builder.load(total), term, flags=["contract"]), total)
        levels = builder.fptosi(builder.load(total), lanes)
        for outside, limit in ((">", lanes([255] * BLEND)), ("<", lanes(None))):
            levels = builder.select(builder.icmp_signed(outside, levels, limit), limit, levels)
        result = builder.trunc(levels, ir.VectorType(ir.IntType(8), BLEND))
        builder.store(result, _bytes_at(builder, out, values[1], BLEND), align=1)

    return types.void(out, to, source, at, stride, weights), generate


@intrinsic  # type: ignore[untyped-decorator]
def transpose(_: Any, out: Any, to: Any, out_stride: Any, source: Any, at: Any, stride: Any) -> Any:
    """Copy a tile of TILE x TILE bytes, turning its rows into columns."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        out, source = _arrays(context, builder, signature, values, (0, 3))

        def row(array: Any, first: Any, step: Any, number: int) -> Any:
            position = builder.add(first, builder.mul(step, step.type(number)))
            return _bytes_at(builder, array, position, TILE)

        rows = [builder.load(row(source, values[4], values[5], n), align=1) for n in range(TILE)]
        half, lanes = TILE // 2, ir.VectorType(ir.IntType(32), TILE)
        zips = [lanes([low + i // 2 + i % 2 * TILE for i in range(TILE)]) for low in (0, half)]
        for _ in range(TILE.bit_length() - 1):  # Each perfect shuffle moves one bit of the index.
            pairs = zip(rows[:half], rows[half:], strict=True)
            rows = [builder.shuffle_vector(a, b, order) for a, b in pairs for order in zips]
        for number, bytes_ in enumerate(rows):
            builder.store(bytes_, row(out, values[1], values[2], number), align=1)

    return types.void(out, to, out_stride, source, at, stride), generate


def _arrays(context: Any, builder: Any, signature: Any, values: Any, which: Any) -> list[Any]:
    return [context.make_array(signature.args[i])(context, builder, values[i]) for i in which]


def _bytes_at(builder: Any, array: Any, position: Any, count: int) -> Any:
    vector = ir.VectorType(ir.IntType(8), count)
    return builder.bitcast(builder.gep(array.data, [position]), vector.as_pointer())
