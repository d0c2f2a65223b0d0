"""The one loop that Numba does not vectorise by itself, written as vector instructions."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

LANES = 4


@intrinsic  # type: ignore[untyped-decorator]
def blend_pixel(
    _context: Any, out: Any, x: Any, line: Any, first: Any, weights: Any, taps: Any
) -> Any:
    """`blend_pixel(out, x, line, first, weights, taps)`, on contiguous float32 arrays.

    Sets RGB pixel x of `out` to the sum over t < taps of weights[x,t] times pixel first + t of
    `line`. `taps` is a multiple of LANES. A pixel is handled as one vector of four floats, so
    both `out` and `line` need a spare float at the end.
    """

    def generate(target: Any, builder: Any, signature: Any, values: Any) -> None:
        out, line, weights = (
            target.make_array(signature.args[i])(target, builder, values[i]).data for i in (0, 2, 4)
        )
        x, first, taps = values[1], values[3], values[5]
        index, vector = x.type, ir.VectorType(ir.FloatType(), LANES)

        def vector_at(floats: Any, offset: Any) -> Any:
            return builder.bitcast(builder.gep(floats, [offset]), vector.as_pointer())

        total = cgutils.alloca_once_value(builder, vector(None))
        with cgutils.for_range_slice(builder, index(0), taps, index(LANES)) as (tap, _):
            shares = builder.load(
                vector_at(weights, builder.add(builder.mul(x, taps), tap)), align=4
            )
            pixels = builder.gep(line, [builder.mul(builder.add(first, tap), index(3))])
            for lane in range(LANES):
                everywhere = ir.VectorType(ir.IntType(32), LANES)([lane] * LANES)
                share = builder.shuffle_vector(shares, shares, everywhere)
                pixel = builder.load(vector_at(pixels, index(3 * lane)), align=4)
                term = builder.fmul(pixel, share, flags=["fast"])
                builder.store(builder.fadd(builder.load(total), term, flags=["fast"]), total)
        builder.store(builder.load(total), vector_at(out, builder.mul(x, index(3))), align=4)

    return types.void(out, x, line, first, weights, taps), generate
