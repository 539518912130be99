"""Numeric and search primitives that kernels call, written so that their loops vectorize."""

import math
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic, register_jitable

from strategies._kernels import jit_inline
from strategies._utils.arrays import Floats, Ints

# ln 2 in two parts. The high part has so few significant bits that its integer multiples are exact.
LN2_HIGH = 0.693145751953125
LN2_LOW = 1.4286068203094173e-06
# Adding this rounds to an integer, and leaves that integer in the low bits of the mantissa.
ROUNDING_SHIFT = 1.5 * 2.0**52
TAYLOR_COEFFICIENTS = tuple(1 / math.factorial(power) for power in range(13, -1, -1))


@register_jitable(fastmath={"contract"})  # type: ignore[untyped-decorator]
def exp(x: float) -> float:
    """Compute `e ** x` for `-700 <= x <= 700`, as `2 ** n` times a Taylor series in the remainder.

    NumPy's `exp` vectorizes only with AVX-512, and Numba's never does. Without vectorization they
    take four times as long as this one.
    """
    shifted = x * (1 / math.log(2)) + ROUNDING_SHIFT
    n = shifted - ROUNDING_SHIFT
    remainder = x - n * LN2_HIGH - n * LN2_LOW
    series = 0.0
    for coefficient in TAYLOR_COEFFICIENTS:
        series = series * remainder + coefficient
    power_of_two_bits = np.int64((np.float64(shifted).view(np.int64) + 1023) << 52)
    return float(series * power_of_two_bits.view(np.float64))


@register_jitable(fastmath={"reassoc", "contract"})  # type: ignore[untyped-decorator]
def dot(values: Floats, weights: Floats, squared: bool) -> float:
    """Compute the dot product of `weights` with `values`, or with their squares if `squared`.

    Unlike that of BLAS, its rounding is independent of the thread count. Reassociation lets the
    sum vectorize.
    """
    total = 0.0
    for index in range(len(values)):
        total += values[index] * (values[index] if squared else 1.0) * weights[index]
    return total


@jit_inline
def find_max(values: Floats, lane_maxima: Floats) -> float:
    """Return the maximum of `values`, ignoring NaN, or -inf if there is none.

    `lane_maxima` is a buffer with one running maximum per SIMD lane, which lets the loop vectorize.
    """
    for lane in range(len(lane_maxima)):
        lane_maxima[lane] = -np.inf
    for start in range(0, len(values), len(lane_maxima)):
        for lane in range(np.uint64(min(len(lane_maxima), len(values) - start))):
            lane_maxima[lane] = select_max(lane_maxima[lane], values[np.uint64(start) + lane])
    maximum = -np.inf
    for lane_maximum in lane_maxima:
        maximum = max(maximum, lane_maximum)
    return maximum


@jit_inline
def find_lower_bound(values: Ints | Floats, low: int, high: int, value: float) -> int:
    """Return the first index in the sorted range `[low, high)` with at least `value`, or `high`."""
    while low < high:
        middle = (low + high) >> 1
        if values[middle] < value:
            low = middle + 1
        else:
            high = middle
    return low


@jit_inline
def replace_heap_min(heap: Ints, value: int) -> None:
    """Replace the root of the binary min-heap `heap` with `value`, and sift it down."""
    parent = 0
    child = 1
    while child < len(heap):
        # Adding the comparison selects the smaller child without a branch.
        child += heap[min(child + 1, len(heap) - 1)] < heap[child]
        if heap[child] >= value:
            break
        heap[parent] = heap[child]
        parent = child
        child = 2 * child + 1
    heap[parent] = value


@intrinsic  # type: ignore[untyped-decorator]
def select_max(_typing_context: Any, _first: Any, _second: Any) -> Any:
    """Return the larger of two floats, ignoring a NaN.

    A comparison would compile to a masked store, which is slow on AMD processors.
    """

    def emit_code(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        double = ir.DoubleType()
        function_type = ir.FunctionType(double, [double, double])
        function = builder.module.declare_intrinsic("llvm.maxnum", [double], function_type)
        return builder.call(function, args)

    return types.float64(types.float64, types.float64), emit_code


@intrinsic  # type: ignore[untyped-decorator]
def count_bits(_typing_context: Any, _bits: Any) -> Any:
    """Count the set bits of a 64-bit integer."""

    def emit_code(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        return builder.ctpop(*args)

    return types.int64(types.int64), emit_code


@intrinsic  # type: ignore[untyped-decorator]
def prefetch(_typing_context: Any, array: Any, _index: Any) -> Any:
    """Start loading `array[index]` into the CPU cache, without blocking. `array` is contiguous."""

    def emit_code(context: Any, builder: Any, _signature: Any, args: Any) -> None:
        address = builder.gep(context.make_array(array)(context, builder, args[0]).data, args[1:])
        pointer = ir.IntType(8).as_pointer()
        int32 = ir.IntType(32)
        function_type = ir.FunctionType(ir.VoidType(), [pointer, int32, int32, int32])
        function = builder.module.declare_intrinsic("llvm.prefetch", [pointer], function_type)
        read_access = int32(0)
        max_locality = int32(3)
        data_cache = int32(1)
        arguments = [builder.bitcast(address, pointer), read_access, max_locality, data_cache]
        builder.call(function, arguments)

    return types.void(array, types.int64), emit_code
