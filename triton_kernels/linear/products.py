"""Matrix products at the two precisions that the kernels use.

| Inputs | `dot` rounds an operand to | `fine_dot` takes each operand as |
|---|---|---|
| bfloat16 | bfloat16 | Two bfloat16 terms, which keep 16 bits |
| float16 | tf32, which has float16's digits and float32's range | The same |
| float32 | Nothing | Itself |
"""

import triton
import triton.language as tl

# A product with this, less its difference from the number, keeps 11 bits.
TF32_SPLITTER = tl.constexpr(2.0**13 + 1)


@triton.jit
def rounded(tile: tl.tensor, V: tl.constexpr) -> tl.tensor:
    """A tile as `dot` takes it. Tensor cores would cut a float32 short, with twice the error and a bias."""
    if V.narrow:
        return tile.to(tl.bfloat16)
    elif V.exact or tile.dtype == tl.float16:
        return tile
    else:
        return tile * TF32_SPLITTER - (tile * TF32_SPLITTER - tile)


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, V: tl.constexpr, total: tl.tensor = None) -> tl.tensor:
    a, b = rounded(a, V), rounded(b, V)
    if a.dtype != b.dtype:
        a, b = a.to(tl.float32), b.to(tl.float32)
    return tl.dot(a, b, total, input_precision="ieee" if V.exact else "tf32")


@triton.jit
def terms_of(tile: tl.tensor, V: tl.constexpr) -> tl.tuple:
    """An operand of `fine_dot`."""
    if V.exact or tile.dtype == tl.bfloat16:
        return (tile,)
    else:
        high = tile.to(tl.bfloat16)
        return high, (tile.to(tl.float32) - high.to(tl.float32)).to(tl.bfloat16)


@triton.jit
def transposed(terms: tl.tuple) -> tl.tuple:
    return [term.T for term in terms]


@triton.jit
def fine_dot(a: tl.tuple, b: tl.tuple) -> tl.tensor:
    total = None
    if len(a) == 2:
        total = tl.dot(a[1], b[0])
    if len(b) == 2:
        total = tl.dot(a[0], b[1], total)
    return tl.dot(a[0], b[0], total, input_precision="ieee" if a[0].dtype == tl.float32 else None)
