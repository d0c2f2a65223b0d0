"""Steps of drawing that Numba does not vectorise by itself, as portable LLVM vectors.

Arrays are contiguous; for resizing they are uint8, with int16 weights. Positions are flat, and
nothing here checks bounds. Numba's disk cache does not see a change here in the kernels that use
this file, so delete `__pycache__` after one.
"""

from collections.abc import Iterable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

BLEND = 32
TILE = 16
LINE = 64  # The bytes in a line of the processor's cache.
ONE = 1 << 14

_WORDS, _SUMS = ir.VectorType(ir.IntType(16), 16), ir.VectorType(ir.IntType(32), 8)


@intrinsic  # type: ignore[untyped-decorator]
def blend(_: Any, out: Any, to: Any, source: Any, at: Any, stride: Any, weights: Any) -> Any:
    """Set BLEND bytes of `out` to the sum of weights[t] / ONE times those at `at + t * stride`.

    Taps go in pairs. A last weight of 0 may stand for a row past the end, which is not read.
    """

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        out, source, weights = _arrays(context, builder, signature, values, (0, 2, 5))
        at, stride, index = values[3], values[4], values[3].type
        last = builder.sub(source.nitems, index(BLEND))
        # Total k holds bytes k, k + 4 and so on, which masks and shifts pick out cheaply.
        totals = [cgutils.alloca_once(builder, _SUMS) for _ in range(4)]
        for total in totals:
            builder.store(_SUMS([ONE // 2] * 8), total)  # So that truncating rounds.
        with cgutils.for_range_slice(builder, index(0), weights.nitems, index(2)) as (tap, _):
            first = builder.add(at, builder.mul(tap, stride))
            second = builder.add(first, stride)
            second = builder.select(builder.icmp_signed(">", second, last), first, second)
            a, b = (
                builder.bitcast(builder.load(_bytes_at(builder, source, p, BLEND), align=1), _WORDS)
                for p in (first, second)
            )
            pair = builder.bitcast(builder.gep(weights.data, [tap]), _vector(16, 2).as_pointer())
            shares = _shuffle(builder, builder.load(pair, align=2), None, [0, 1] * 8)
            for half, (even, odd) in enumerate((totals[:2], totals[2:])):
                words = _shuffle(
                    builder, a, b, [i + row for i in range(half, 16, 2) for row in (0, 16)]
                )
                low, high = (
                    builder.and_(words, _WORDS([255] * 16)),
                    builder.lshr(words, _WORDS([8] * 16)),
                )
                for total, pixels in ((even, low), (odd, high)):
                    terms = _multiply_pairs(context, builder, pixels, shares)
                    builder.store(builder.add(builder.load(total), terms), total)

        packed = _SUMS(None)
        for byte, total in enumerate(totals):
            levels = builder.ashr(builder.load(total), _SUMS([ONE.bit_length() - 1] * 8))
            for outside, limit in ((">", _SUMS([255] * 8)), ("<", _SUMS(None))):
                levels = builder.select(builder.icmp_signed(outside, levels, limit), limit, levels)
            packed = builder.or_(packed, builder.shl(levels, _SUMS([8 * byte] * 8)))
        result = builder.bitcast(packed, _vector(8, BLEND))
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
        half = TILE // 2
        zips = [[low + i // 2 + i % 2 * TILE for i in range(TILE)] for low in (0, half)]
        for _ in range(TILE.bit_length() - 1):  # Each perfect shuffle moves one bit of the index.
            pairs = zip(rows[:half], rows[half:], strict=True)
            rows = [_shuffle(builder, a, b, order) for a, b in pairs for order in zips]
        for number, bytes_ in enumerate(rows):
            builder.store(bytes_, row(out, values[1], values[2], number), align=1)

    return types.void(out, to, out_stride, source, at, stride), generate


@intrinsic  # type: ignore[untyped-decorator]
def clear_line(_: Any, out: Any, to: Any) -> Any:
    """Zero LINE bytes at a multiple of LINE, without reading them first as a plain store does.

    Other threads see them after any locked instruction, such as that which takes the GIL.
    """

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        [out] = _arrays(context, builder, signature, values, (0,))
        place = _bytes_at(builder, out, values[1], LINE)
        store = builder.store(_vector(8, LINE)(None), place, align=LINE)
        store.set_metadata("nontemporal", builder.module.add_metadata([ir.IntType(32)(1)]))

    return types.void(out, to), generate


@intrinsic  # type: ignore[untyped-decorator]
def load_word(_: Any, source: Any, at: Any) -> Any:
    """Eight bytes from any position, as a uint64."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        [source] = _arrays(context, builder, signature, values, (0,))
        word = builder.load(_bytes_at(builder, source, values[1], 8), align=1)
        return builder.bitcast(word, ir.IntType(64))

    return types.uint64(source, at), generate


def _multiply_pairs(context: Any, builder: Any, words: Any, shares: Any) -> Any:
    """Two vectors of 16 int16 -> 8 int32: the sums of neighbouring products."""
    if "+avx2" in context.codegen().magic_tuple()[2]:  # LLVM does not find this instruction itself.
        signature = ir.FunctionType(_SUMS, [words.type, words.type])
        function = cgutils.get_or_insert_function(
            builder.module, signature, "llvm.x86.avx2.pmadd.wd"
        )
        return builder.call(function, [words, shares])
    products = builder.mul(*(builder.sext(each, _vector(32, 16)) for each in (words, shares)))
    return builder.add(*(_shuffle(builder, products, None, range(i, 16, 2)) for i in (0, 1)))


def _vector(bits: int, count: int) -> Any:
    return ir.VectorType(ir.IntType(bits), count)


def _shuffle(builder: Any, first: Any, second: Any, order: Iterable[int]) -> Any:
    """The elements at these places in the two vectors, laid end to end."""
    places = list(order)
    return builder.shuffle_vector(first, second or first, _vector(32, len(places))(places))


def _arrays(context: Any, builder: Any, signature: Any, values: Any, which: Any) -> list[Any]:
    return [context.make_array(signature.args[i])(context, builder, values[i]) for i in which]


def _bytes_at(builder: Any, array: Any, position: Any, count: int) -> Any:
    return builder.bitcast(builder.gep(array.data, [position]), _vector(8, count).as_pointer())
