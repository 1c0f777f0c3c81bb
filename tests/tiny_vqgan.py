"""LVM's VQGAN with random weights under its published key names, and its arithmetic from its description."""

import json

import torch
from torch.nn import functional

FACTORS = (1, 1, 2, 2, 3)


class Vqgan:
    """Each weight is made the first time that the arithmetic asks for it."""

    def __init__(self, codes=200):
        self.weights = {"quantize.embedding.weight": 0.5 * torch.randn(codes, 8)}

    def _get(self, name, *shape, spread, centre=0.0):
        if name not in self.weights:
            self.weights[name] = centre + spread * torch.randn(shape)
        return self.weights[name]

    def _conv(self, name, x, width, side=3, stride=1):
        weight = self._get(f"{name}.weight", width, x.shape[1], side, side, spread=(x.shape[1] * side**2) ** -0.5)
        x = functional.pad(x, (0, 1, 0, 1) if stride == 2 else (side // 2,) * 4)
        return functional.conv2d(x, weight, self._get(f"{name}.bias", width, spread=0.1), stride)

    def _norm(self, name, x):
        weight, bias = (
            self._get(f"{name}.weight", x.shape[1], spread=0.1, centre=1),
            self._get(f"{name}.bias", x.shape[1], spread=0.1),
        )
        return functional.silu(functional.group_norm(x, 32, weight, bias, 1e-6))

    def _block(self, name, x, width):
        y = self._conv(f"{name}.conv1", self._norm(f"{name}.norm1", x), width)
        y = self._conv(f"{name}.conv2", self._norm(f"{name}.norm2", y), width)
        return y + (x if x.shape[1] == width else self._conv(f"{name}.nin_shortcut", x, width, 1))

    def encode(self, x):
        x = self._conv("encoder.conv_in", x, 32)
        for level, factor in enumerate(FACTORS):
            x = self._block(f"encoder.down.{level}.block.0", x, 32 * factor)
            x = self._conv(f"encoder.down.{level}.downsample.conv", x, 32 * factor, stride=2) if level < 4 else x
        x = self._block("encoder.mid.block_2", self._block("encoder.mid.block_1", x, 96), 96)
        x = self._conv("quant_conv", self._conv("encoder.conv_out", self._norm("encoder.norm_out", x), 8), 8, 1)
        return torch.cdist(x.flatten(2).mT.double(), self.weights["quantize.embedding.weight"].double()).argmin(2)

    def decode(self, codes):
        x = self.weights["quantize.embedding.weight"][codes].mT.unflatten(2, (16, 16))
        x = self._conv("decoder.conv_in", self._conv("post_quant_conv", x, 8, 1), 96)
        x = self._block("decoder.mid.block_2", self._block("decoder.mid.block_1", x, 96), 96)
        for level, factor in reversed(list(enumerate(FACTORS))):
            for block in range(2):
                x = self._block(f"decoder.up.{level}.block.{block}", x, 32 * factor)
            if level:
                x = self._conv(
                    f"decoder.up.{level}.upsample.conv", functional.interpolate(x, scale_factor=2), 32 * factor
                )
        return self._conv("decoder.conv_out", self._norm("decoder.norm_out", x), 3)

    def save(self, folder):
        self.decode(self.encode(torch.rand(1, 3, 256, 256)))
        folder.mkdir(exist_ok=True)
        torch.save(self.weights, folder / "pytorch_model.bin")
        (folder / "config.json").write_text(
            json.dumps({"hidden_channels": 32, "channel_mult": FACTORS, "num_res_blocks": 1})
        )
        return folder
