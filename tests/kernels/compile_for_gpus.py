"""Compile the launches of real passes for an A100 and for Hopper, with no GPU. Prints a JSON line for each.

It runs in a process of its own, because the other tests have Triton in interpreter mode.
"""

import json

import torch
import triton
from cov_kernels import Cache, Weight, gpu
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import JITFunction

TYPES = {torch.float32: "fp32", torch.float16: "fp16", torch.bfloat16: "bf16", torch.int32: "i32", torch.int64: "i64"}


def compile_launch(kernel, *args, grid, warmup, **options):
    values = dict(zip(kernel.arg_names, args, strict=False)) | {
        n: options.pop(n) for n in kernel.arg_names[len(args) :]
    }
    signature, constants, hints = {}, {}, {}
    for index, parameter in enumerate(kernel.params):
        name, value = parameter.name, values[parameter.name]
        special = isinstance(value, int) and not parameter.do_not_specialize
        if parameter.is_constexpr or value is None or (special and value == 1):
            signature[name], constants[name] = "constexpr", value
            continue
        signature[name] = (
            f"*{TYPES[value.dtype]}" if torch.is_tensor(value) else {int: "i32", float: "fp32"}[type(value)]
        )
        if torch.is_tensor(value) or (special and value % 16 == 0):
            hints[(index,)] = [["tt.divisibility", 16]]
    for capability in (80, 90):
        compiled = triton.compile(
            ASTSource(kernel, signature, constants, hints), GPUTarget("cuda", capability, 32), options
        )
        print(json.dumps({"kernel": kernel.__name__, "sm": capability, "shared": compiled.metadata.shared}))


def tensor(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


def decoder_pass(dtype, rows, hidden, mlp, heads, key_heads):
    size, positions, tokens = hidden // heads, tensor(1, dtype=torch.int32), tensor(1, 2048, dtype=torch.int32)
    x, qkv = tensor(rows, hidden, dtype=dtype), tensor(rows, (heads + 2 * key_heads) * size, dtype=dtype)
    pages = tensor(32, key_heads, 64, size, dtype=dtype)
    cache = Cache(pages, pages, tensor(1, 32, dtype=torch.int32))
    table = Weight(tensor(8292, hidden, dtype=dtype), tensor(8292), 8292)
    gpu.embed(tokens, positions, table, tensor(rows, hidden))
    gpu.rms_norm(x if rows > 1 else None, tensor(rows, hidden), tensor(hidden), 1e-6, x)
    gpu.rope_cache(qkv, positions, tensor(2048, size), cache)
    gpu.attention(qkv, positions, cache, x)
    gpu.linear(x, Weight(tensor(2 * mlp, hidden, dtype=dtype), None, mlp, True), tensor(rows, mlp, dtype=dtype))
    gpu.linear(x, table, tensor(rows, 8292))


def main():
    JITFunction.run = compile_launch
    decoder_pass(torch.bfloat16, 1, 4096, 11008, 32, 32)
    decoder_pass(torch.float16, 64, 4096, 11008, 32, 32)
    decoder_pass(torch.float32, 16, 192, 512, 4, 2)
    codes, positions = tensor(8, dtype=torch.int32), tensor(1, dtype=torch.int32)
    gpu.sample(tensor(8, 8292), 8192, positions, tensor(1, dtype=torch.int64), tensor(1, 3), codes)
    gpu.accept(codes, tensor(1, 2048, dtype=torch.int32), positions, positions, 256)
    gpu.nearest_code(tensor(8, 64), Weight(tensor(8192, 64), tensor(8192), 8192), codes)
    gpu.slerp(tensor(1, 16384), tensor(1, 16384), tensor(2), tensor(1, 2, 16384))
    gpu.ddim_step(tensor(16384), tensor(16384, dtype=torch.float16), (1.0, 0.1), tensor(16384))


if __name__ == "__main__":
    main()
