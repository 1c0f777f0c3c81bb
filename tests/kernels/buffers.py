import torch

TOLERANCE = {torch.float32: 3e-6, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}


def poisoned(ops, *shape, dtype=torch.float32):
    """An output that fails any comparison wherever a kernel does not write it."""
    return torch.full(shape, torch.nan if dtype.is_floating_point else -7, dtype=dtype, device=ops.device)


def ints(ops, values):
    return torch.as_tensor(values).to(ops.device, torch.int32, copy=True)


def product(ops, x, weight, prefill=False):
    out = poisoned(ops, len(x), weight.outputs)
    ops.linear(x, weight, out, prefill)
    return out


def stored(ops, matrix, format, gains=None):
    """The C++ kernels' weights as rounded, read back through one-hot rows."""
    return product(ops, torch.eye(matrix.shape[1]), ops.pack([matrix], format=format, gains=gains)).T.double()
