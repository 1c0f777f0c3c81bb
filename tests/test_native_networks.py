"""Whole networks over the C++ convolution and norm, against diffusers' own modules in float64."""

import diffusers
import pytest
import torch

from cov_engine.diffusion import fused
from cov_engine.diffusion.fusing import fuse

from .conftest import operators
from .helpers import relative_error
from .test_fusing import CONDITIONAL, count, pair
from .tiny_diffusion import small

AUTOENCODER = small(("DownEncoderBlock2D", "UpDecoderBlock2D"), 8, 16)


@pytest.mark.parametrize("size", [(4, 6), (7, 5)], ids=["even", "odd"])
def test_a_conditional_unet(size):
    ops = operators(None)
    model, oracle = pair(diffusers.UNet2DConditionModel(**CONDITIONAL, attention_head_dim=2), ops)
    latents, context = torch.randn(2, 4, *size), torch.randn(1, 5, 12).expand(2, -1, -1)
    fuse(model, ops, 1000, context[:1])
    assert (count(model, fused.Convolution), count(model, fused.Upsampler)) == (19, 1)
    expected = oracle(latents.double(), 9, context.double()).sample
    assert relative_error(model(latents, torch.tensor(9), context).sample, expected) < 1e-4


def test_an_autoencoder():
    ops, pixels = operators(None), torch.randn(2, 3, 10, 6)
    model, oracle = pair(diffusers.VQModel(**AUTOENCODER, latent_channels=3), ops)
    assert count(fuse(model, ops), fused.Convolution) == 25
    assert relative_error(model.encoder(pixels), oracle.encoder(pixels.double())) < 3e-5
    assert relative_error(model.decoder(pixels), oracle.decoder(pixels.double())) < 3e-5


def test_a_16_bit_network_is_left_to_pytorch():
    model = fuse(diffusers.VQModel(**AUTOENCODER).bfloat16(), operators(None))
    assert count(model, fused.Convolution) == count(model, fused.Resnet) == 0
