import diffusers
import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

from cov_engine import Interpolator
from cov_engine.diffusion.schedule import Schedule

from .helpers import photo, pixels, relative_error, require_hub
from .tiny_diffusion import edit_json, levels_of, paper_chain, pixel_model, signed, small, stable_diffusion

CAT, CUP = photo("chelsea"), photo("coffee")


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pixel")
    pixel_model(folder)
    return Interpolator.from_pretrained(folder, device="cpu")


def assert_frames(chain, expected):
    """Each 8-bit pixel is the float64 one rounded, give or take a twentieth of a level."""
    assert len(chain.frames) == len(expected) + 2
    for frame, picture in zip(chain.frames[1:-1], expected, strict=True):
        assert levels_of(picture).std() > 5
        assert np.abs(pixels(frame) - levels_of(picture)).max() < 0.55


@pytest.mark.parametrize("method", ["slerp", "linear"])
def test_chains_equal_the_paper_in_float64_on_real_weights(method):
    name = require_hub("google/ddpm-cifar10-32", "model_index.json")
    unet, timesteps = diffusers.UNet2DModel.from_pretrained(name).double(), [0, *range(0, 1000, 200)]
    products = np.cumprod(1 - np.linspace(1e-4, 0.02, 1000))
    alpha_bars = [1.0, *products[timesteps[1:]]]
    expected = paper_chain(
        lambda z, t: unet(z, timesteps[t]).sample, timesteps, alpha_bars, signed(CAT, 32), signed(CUP, 32), 2, method
    )
    assert_frames(Interpolator.from_pretrained(name, device="cpu")(CAT, CUP, 2, 5, method), expected)


@pytest.mark.parametrize(("kind", "real_vae"), [("epsilon", False), ("v_prediction", False), ("epsilon", True)])
def test_stable_diffusion_equals_the_paper_in_float64(tmp_path, kind, real_vae):
    vae = diffusers.AutoencoderKL.from_pretrained(require_hub("stabilityai/sd-vae-ft-mse")) if real_vae else None
    vae, unet, context = (part.double() for part in stable_diffusion(tmp_path, vae, kind))
    timesteps, size = [0, 1, 251, 501, 751], 64 if real_vae else 16
    alpha_bars = np.cumprod(1 - np.linspace(0.00085**0.5, 0.012**0.5, 1000) ** 2)[timesteps]

    def noise_at(z, t):
        out = unet(z, timesteps[t], context).sample
        return out if kind == "epsilon" else alpha_bars[t] ** 0.5 * out + (1 - alpha_bars[t]) ** 0.5 * z

    with torch.no_grad():
        ends = (vae.encode(signed(image, size)).latent_dist.mean * 0.18215 for image in (CAT, CUP))
        expected = [vae.decode(z / 0.18215).sample for z in paper_chain(noise_at, timesteps, alpha_bars, *ends, 2)]
    assert_frames(Interpolator.from_pretrained(tmp_path, device="cpu")(CAT, CUP, 2, 4), expected)


def test_a_vq_latent_model_equals_the_paper_in_float64(tmp_path):
    vq = diffusers.VQModel(
        scaling_factor=2.0, num_vq_embeddings=32, **small(("DownEncoderBlock2D", "UpDecoderBlock2D"), 8, 8)
    )
    vq.quantize.embedding.weight.data.normal_(0, 0.3)
    unet = diffusers.UNet2DModel(sample_size=8, **small(("DownBlock2D", "UpBlock2D"), 8, 16))
    diffusers.LDMPipeline(vq, unet, diffusers.DDIMScheduler(timestep_spacing="trailing")).save_pretrained(tmp_path)
    vq, unet, timesteps = vq.double(), unet.double(), [0, 332, 666, 999]
    alpha_bars = [1.0, *np.cumprod(1 - np.linspace(1e-4, 0.02, 1000))[timesteps[1:]]]
    with torch.no_grad():
        ends = (vq.encode(signed(image, 16)).latents * 2 for image in (CAT, CUP))
        latents = paper_chain(lambda z, t: unet(z, timesteps[t]).sample, timesteps, alpha_bars, *ends, 1)
        expected = [vq.decode(z / 2).sample for z in latents]
    assert_frames(Interpolator.from_pretrained(tmp_path, device="cpu")(CAT, CUP, 1, 3), expected)


@pytest.mark.parametrize("kind", ["epsilon", "v_prediction"])
@pytest.mark.parametrize(
    "settings", [{}, {"steps_offset": 1, "set_alpha_to_one": False}, {"timestep_spacing": "trailing"}]
)
def test_steps_equal_diffusers_schedulers(kind, settings):
    settings = {"beta_schedule": "scaled_linear", "prediction_type": kind, **settings}
    schedule, sample, prediction = Schedule(settings | {"clip_sample": True}), 3 * torch.randn(99), torch.randn(99)
    for steps, oracle in (
        (schedule.denoising(10), diffusers.DDIMScheduler(clip_sample=False, **settings)),
        (schedule.inversion(10, "destination"), diffusers.DDIMInverseScheduler(clip_sample=False, **settings)),
    ):
        oracle.set_timesteps(10)
        assert [step.timestep for step in steps] == oracle.timesteps.tolist()
        for step in steps:
            expected = oracle.step(prediction, step.timestep, sample).prev_sample
            assert relative_error(step.scales[0] * sample + step.scales[1] * prediction, expected) < 1e-5


@pytest.mark.parametrize("spacing", ["leading", "trailing", "linspace"])
def test_both_directions_walk_the_same_levels_for_any_number_of_steps(spacing):
    schedule = Schedule({"beta_schedule": "linear", "timestep_spacing": spacing})
    for count in (1, 7, 61, 103, 333, 1000):
        timesteps = [level.timestep for level in schedule.levels(count)[1:]]
        assert timesteps == sorted(set(timesteps) & set(range(1000)))
        assert len(timesteps) == count
        there, back = schedule.inversion(count), schedule.denoising(count)[::-1]
        assert np.allclose([a.scales[0] * b.scales[0] for a, b in zip(there, back, strict=True)], 1)


def test_a_batch_gives_each_pair_its_own_chain(tiny):
    pairs = [(CAT, CUP), (CUP, CAT), (CAT, CAT)]
    for pair, chain in zip(pairs, tiny.batch(pairs, 3, 4), strict=True):
        assert np.abs(pixels(chain.strip()) - pixels(tiny(*pair, 3, 4).strip())).max() <= 1
    assert chain.frames[1] == chain.frames[3]
    assert pixels(chain.frames[1]).std() > 5


def test_rgb_baseline_and_saving(tiny, tmp_path):
    chain = tiny(Image.new("RGB", (9, 7), (0, 30, 240)), Image.new("RGB", (5, 5), (100, 32, 0)), method="rgb", size=8)
    colours = [(0, 30, 240), (33, 31, 160), (67, 31, 80), (100, 32, 0)]
    chain.save(tmp_path / "strip.png")
    chain.save(tmp_path / "new" / "morph.GIF")
    strip, animation = Image.open(tmp_path / "strip.png"), Image.open(tmp_path / "new" / "morph.GIF")
    assert (strip.size, animation.n_frames) == ((32, 8), 4)
    for index, colour in enumerate(colours):
        animation.seek(index)
        assert strip.getpixel((8 * index, 0)) == animation.convert("RGB").getpixel((0, 0)) == colour


@pytest.mark.parametrize(
    "option",
    [
        {"num_intermediates": -1},
        {"num_inference_steps": 0},
        {"num_inference_steps": 1001},
        {"method": "cubic"},
        {"inversion_timestep": "x"},
        {"size": 15},
    ],
)
def test_bad_arguments_are_named(tiny, option):
    ((name, value),) = option.items()
    with pytest.raises(ValueError, match=f"{name}.*{value}"):
        tiny(CAT, CUP, **option)


def test_non_finite_and_missing_weights_raise(tmp_path):
    pixel_model(tmp_path)
    path = tmp_path / "unet" / "diffusion_pytorch_model.safetensors"
    weights = {name: tensor.clone() for name, tensor in load_file(path).items()}
    weights["conv_out.bias"][0] = torch.inf
    save_file(weights, path)
    with pytest.raises(FloatingPointError, match="NaN or infinity"):
        Interpolator.from_pretrained(tmp_path, device="cpu")(CAT, CUP, 1, 2)
    del weights["conv_out.bias"]
    save_file(weights, path)
    with pytest.raises(ValueError, match=r"conv_out\.bias"):
        Interpolator.from_pretrained(tmp_path, device="cpu")
    edit_json(tmp_path / "scheduler" / "scheduler_config.json", prediction_type="sample")
    with pytest.raises(ValueError, match="prediction_type='sample'"):
        Interpolator.from_pretrained(tmp_path, device="cpu")
