"""Compile the launches of real passes for an A100 and for Hopper, with no GPU. Prints a JSON line for each.

It runs in a process of its own, because the other tests have Triton in interpreter mode.
"""

import dataclasses
import json

import torch
import triton
from cov_kernels import Cache, Norm, Posterior
from cov_kernels.gpu import Card, TritonOperators
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import JITFunction, mangle_type

A100, H20 = Card(80, 108, 163 << 10), Card(90, 78, 227 << 10)


def compile_launch(card, kernel, *args, grid, warmup, **options):
    values = dict(zip(kernel.arg_names, args, strict=False))
    values |= {name: options.pop(name) for name in kernel.arg_names[len(args) :]}
    signature, constants, hints = {}, {}, {}
    for index, parameter in enumerate(kernel.params):
        name, value = parameter.name, values[parameter.name]
        special = isinstance(value, int) and not parameter.do_not_specialize
        if parameter.is_constexpr or value is None or (special and value == 1):
            signature[name], constants[name] = "constexpr", value
            continue
        signature[name] = mangle_type(value) if torch.is_tensor(value) else {int: "i32", float: "fp32"}[type(value)]
        if torch.is_tensor(value) or (special and value % 16 == 0):
            hints[(index,)] = [["tt.divisibility", 16]]
    source, target = ASTSource(kernel, signature, constants, hints), GPUTarget("cuda", card.capability, 32)
    compiled = triton.compile(source, target, options)
    spare = card.shared_memory - compiled.metadata.shared
    print(json.dumps({"kernel": kernel.__name__, "sm": card.capability, "spare_shared_memory": spare}))
    return compiled


def tensor(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


def decoder_pass(ops, dtype, format, rows, hidden=4096, mlp=11008, heads=32, key_heads=32, small_cache=False):
    size, positions, tokens = hidden // heads, tensor(1, dtype=torch.int32), tensor(1, 2048, dtype=torch.int32)
    x, qkv = tensor(rows, hidden, dtype=dtype), tensor(rows, (heads + 2 * key_heads) * size, dtype=dtype)
    pages = tensor(32, key_heads, 64, size, dtype=ops.small_cache_dtype() if small_cache else dtype)
    cache, stream = Cache(pages, pages, tensor(1, 32, dtype=torch.int32)), ops.new_stream(rows, hidden, dtype, 1e-6)

    cache, stream = (dataclasses.replace(each, prefill=rows > 64) for each in (cache, stream))

    def weight(outputs, gated=False, format=format):
        return ops.pack([tensor(outputs, hidden, dtype=dtype)], None, gated, format)

    ops.start_stream(tokens, positions, weight(8292, format=None), tensor(hidden), stream)
    ops.project_heads(stream, weight(qkv.shape[1]), positions, tensor(2048, size), cache, qkv)
    ops.attention(qkv, positions, cache, x)
    ops.project_back(x, weight(hidden), tensor(hidden), stream)
    ops.project(stream, weight(2 * mlp, gated=True), tensor(rows, mlp, dtype=dtype))


def the_rest(ops):
    codes, positions = tensor(8, dtype=torch.int32), tensor(1, dtype=torch.int32)
    ops.sample(tensor(8, 8292), 8192, positions, tensor(1, dtype=torch.int64), tensor(1, 3), codes)
    ops.accept(codes, tensor(1, 2048, dtype=torch.int32), positions, positions, 256)
    ops.nearest_code(tensor(8, 64), ops.pack_codebook(tensor(8192, 64)), codes)
    ops.slerp(tensor(1, 16384), tensor(1, 16384), tensor(2), tensor(1, 2, 16384))
    ops.ddim_step(tensor(16384), tensor(16384), (1.0, 0.1), tensor(16384), Posterior((1, 1, 1), tensor(16384)))
    x, vector = tensor(2, 4096, 320, dtype=torch.float16), tensor(320, dtype=torch.float16)
    ops.group_norm(x, vector, Norm(vector, vector, 1e-5, 32), True, x)
    ops.layer_norm(x, x, Norm(vector, vector, 1e-5), x)
    ops.geglu(x, tensor(2, 4096, 160, dtype=torch.float16))
    ops.add_bias(x, x, vector)


def operators(card):
    JITFunction.run = lambda kernel, *args, **options: compile_launch(card, kernel, *args, **options)
    return TritonOperators(torch.device("meta"), card)


def main():
    for ops in map(operators, (A100, H20)):
        decoder_pass(ops, torch.bfloat16, None, 1)
        decoder_pass(ops, torch.bfloat16, None, 768)
        decoder_pass(ops, torch.float16, "fp8", 64, small_cache=True)
        decoder_pass(ops, torch.bfloat16, "int8", 768)
        decoder_pass(ops, torch.bfloat16, "int4", 8)
        decoder_pass(ops, torch.float32, None, 16, 192, 512, 4, 2)
        the_rest(ops)


if __name__ == "__main__":
    main()
