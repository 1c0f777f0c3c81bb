"""Quantised weights to 16-bit floats, two at a time and with no conversion instruction, which would be the limit."""

import triton
import triton.language as tl


@triton.constexpr_function
def _ptx(format, field, bf16, scaled):
    """A code is put into the low bits of a float whose last place is worth 1, and that float is taken off again."""
    kind, one, base = ("bf16x2", 0x3F80, 0x4300) if bf16 else ("f16x2", 0x3C00, 0x6400)

    def both(bits):
        return hex(bits * 0x10001)

    def fma(factor, term):
        return f"mov.b32 f, {factor}; mov.b32 t, {term}; fma.rn.{kind} w, w, f, t;"

    if format == "int4":
        steps = f"shr.b32 w, $1, {4 * field}; lop3.b32 w, w, {both(15)}, {both(base)}, 0xEA;"
        steps += fma(both(one), both(0x8000 | base + 8))
    elif format == "fp8":  # Its bits, moved to a wider float's places, are the value times a power of two.
        steps = f"shl.b32 t, $1, {8 - 8 * field}; shr.b32 w, t, {4 if bf16 else 1};"
        steps += f"and.b32 w, w, {both(0x07F0 if bf16 else 0x3F80)}; lop3.b32 w, t, {both(0x8000)}, w, 0xEA;"
        steps += fma(both(0x7B80 if bf16 else 0x5C00), both(0x8000))
    elif bf16:  # Only seven bits fit. The sign bit doubles what is taken off.
        steps = f"shr.b32 t, $1, {8 * field}; lop3.b32 w, t, {both(127)}, {both(base)}, 0xEA;"
        steps += f"lop3.b32 t, t, {both(128)}, {both(0x8000 | base)}, 0xEA;" + fma(both(one), "t")
    else:
        steps = f"shr.b32 w, $1, {8 * field}; lop3.b32 w, w, {both(255)}, {both(base + 128)}, 0x6A;"
        steps += fma(both(one), both(0x8000 | base + 128))
    return f"{{ .reg .b32 w, f, t; {steps} {fma('$2', both(0x8000)) if scaled else ''} mov.b32 $0, w; }}"


@triton.jit
def _field(words, scales, FIELD: tl.constexpr, FORMAT: tl.constexpr, PTX: tl.constexpr, SCALED: tl.constexpr):
    """One field of each of `words`, times `scales` and in their type."""
    if PTX:
        code: tl.constexpr = _ptx(FORMAT, FIELD, scales.dtype == tl.bfloat16, SCALED)
        if SCALED:
            values = tl.inline_asm_elementwise(code, "=r,r,r", [words, scales], scales.dtype, is_pure=True, pack=2)
        else:
            values = tl.inline_asm_elementwise(code, "=r,r", [words], scales.dtype, is_pure=True, pack=2)
    else:
        codes = (words >> 4 * FIELD & 15) - 8 if FORMAT == "int4" else (words >> 8 * FIELD).to(tl.int8).to(tl.int32)
        if FORMAT == "fp8":
            codes = ((codes & 128) << 8 | (codes & 127) << 7).to(tl.int16).to(tl.float16, bitcast=True) * 256
        values = codes.to(scales.dtype) * (scales if SCALED else 1)
    return values


@triton.jit
def unpack(words, scales, FORMAT: tl.constexpr, PTX: tl.constexpr, SCALED: tl.constexpr):
    """The weights [outputs, group] that `words` hold. Putting the fields end to end only renames registers."""
    first, second = _field(words, scales, 0, FORMAT, PTX, SCALED), _field(words, scales, 1, FORMAT, PTX, SCALED)
    if FORMAT == "int4":
        third, fourth = _field(words, scales, 2, FORMAT, PTX, SCALED), _field(words, scales, 3, FORMAT, PTX, SCALED)
        first, second = _end_to_end(first, second), _end_to_end(third, fourth)
    return _end_to_end(first, second)


@triton.jit
def _end_to_end(left, right):
    return tl.reshape(tl.permute(tl.join(left, right), 0, 2, 1), [left.shape[0], 2 * left.shape[1]])
