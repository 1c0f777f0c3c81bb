"""UNets and autoencoders over the engine's operators, against diffusers' own modules in float64."""

import copy

import diffusers
import pytest
import torch

from cov_engine.diffusion import fused
from cov_engine.diffusion.fusing import fuse

from .conftest import GPU, operators
from .helpers import relative_error
from .tiny_diffusion import small

CONDITIONAL = small(("CrossAttnDownBlock2D", "CrossAttnUpBlock2D"), 8, 16) | {"cross_attention_dim": 12}
TOLERANCE = 5e-3 if GPU else 2e-5  # cuDNN's convolutions use TF32.


@pytest.fixture(params=["torch", "triton"])
def ops(request):
    ops = operators(request.param)
    ops.fuses_networks = True
    return ops


def pair(model, ops):
    """The model on the operators' device, and a float64 copy. No norm is 1 and no bias is 0."""
    for parameter in model.eval().requires_grad_(False).parameters():
        parameter += 0.2 * torch.randn_like(parameter) * (parameter.ndim == 1)
    return copy.deepcopy(model).to(ops.device), model.double()


def count(model, kind):
    return sum(isinstance(module, kind) for module in model.modules())


@pytest.mark.parametrize(
    ("settings", "resnets", "transformers"),
    [
        ({"use_linear_projection": True, "attention_head_dim": (2, 4)}, 8, 7),
        ({"transformer_layers_per_block": 2, "attention_head_dim": 2}, 8, 7),
        ({"only_cross_attention": True, "mid_block_only_cross_attention": False, "attention_head_dim": 2}, 8, 1),
        ({"resnet_time_scale_shift": "scale_shift"}, 0, 0),
    ],
    ids=["SD 2", "SD 1 and deeper", "unusual attention", "unusual time"],
)
def test_a_conditional_unet(ops, settings, resnets, transformers):
    model, oracle = pair(diffusers.UNet2DConditionModel(**CONDITIONAL, **settings), ops)
    latents, context = torch.randn(2, 4, 4, 6), torch.randn(1, 5, 12)
    fuse(model, ops, 1001, context.to(ops.device))
    assert (count(model, fused.Resnet), count(model, fused.Transformer)) == (resnets, transformers)
    given = (latents, torch.tensor(1000), context.expand(2, -1, -1))
    expected = oracle(latents.double(), 1000, given[2].double()).sample
    assert relative_error(model(*(each.to(ops.device) for each in given)).sample, expected) < 10 * TOLERANCE


def test_a_pixel_unet(ops):
    model, oracle = pair(diffusers.UNet2DModel(**small(("AttnDownBlock2D", "AttnUpBlock2D"), 8, 16)), ops)
    pixels = torch.randn(2, 3, 4, 4)
    assert count(fuse(model, ops, 1000), fused.Resnet) == 8
    assert relative_error(model(pixels.to(ops.device), 7).sample, oracle(pixels.double(), 7).sample) < TOLERANCE


@pytest.mark.parametrize("kind", [diffusers.AutoencoderKL, diffusers.VQModel])
def test_an_autoencoder(ops, kind):
    model, oracle = pair(kind(**small(("DownEncoderBlock2D", "UpDecoderBlock2D"), 8, 16), latent_channels=3), ops)
    pixels = torch.randn(2, 3, 4, 6)
    assert count(fuse(model, ops), fused.Resnet) == 10
    for part in ("encoder", "decoder"):
        found = getattr(model, part)(pixels.to(ops.device))
        assert relative_error(found, getattr(oracle, part)(pixels.double())) < TOLERANCE
