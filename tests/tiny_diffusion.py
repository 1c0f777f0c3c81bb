"""Small seeded models in diffusers' layouts, and the paper's algorithms written out in float64."""

import json

import diffusers
import numpy as np
import torch
from PIL import Image


def small(blocks, *widths):
    return {
        "down_block_types": (blocks[0],) * len(widths),
        "up_block_types": (blocks[1],) * len(widths),
        "block_out_channels": widths,
        "layers_per_block": 1,
        "norm_num_groups": 4,
    }


def pixel_model(folder, **scheduler):
    unet = diffusers.UNet2DModel(sample_size=16, **small(("DownBlock2D", "UpBlock2D"), 8, 16)).eval()
    diffusers.DDPMPipeline(unet, diffusers.DDPMScheduler(beta_end=0.005, **scheduler)).save_pretrained(folder)
    return unet


def stable_diffusion(folder, vae=None, prediction_type="epsilon"):
    """As SD 2.1 lies on the hub: a PNDM scheduler, and a tokenizer that pads with '!'."""
    from transformers import CLIPTextConfig, CLIPTextModel, CLIPTokenizer

    vae = vae or diffusers.AutoencoderKL(**small(("DownEncoderBlock2D", "UpDecoderBlock2D"), 8, 8))
    unet = diffusers.UNet2DConditionModel(
        sample_size=8, cross_attention_dim=16, **small(("CrossAttnDownBlock2D", "CrossAttnUpBlock2D"), 16, 16)
    )
    text = CLIPTextModel(
        CLIPTextConfig(
            vocab_size=4,
            hidden_size=16,
            intermediate_size=8,
            num_hidden_layers=1,
            num_attention_heads=2,
            bos_token_id=2,
            eos_token_id=3,
        )
    )
    tokenizer = CLIPTokenizer(
        {"!": 0, "a": 1, "<|startoftext|>": 2, "<|endoftext|>": 3}, [], pad_token="!", model_max_length=77
    )
    scheduler = diffusers.PNDMScheduler(
        beta_start=0.00085,
        beta_end=0.012,
        beta_schedule="scaled_linear",
        steps_offset=1,
        prediction_type=prediction_type,
    )
    diffusers.StableDiffusionPipeline(
        vae.eval(), text.eval(), tokenizer, unet.eval(), scheduler, None, None, requires_safety_checker=False
    ).save_pretrained(folder)
    return vae, unet, text(torch.tensor([[2, 3] + [0] * 75]))[0].detach()


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def signed(image, size):
    return torch.tensor(np.asarray(image.resize((size, size), Image.BICUBIC)) / 127.5 - 1).permute(2, 0, 1)[None]


def levels_of(picture):
    """8-bit levels, not rounded."""
    return ((picture[0].permute(1, 2, 0) + 1) * 127.5).clamp(0, 255).numpy()


@torch.no_grad()
def paper_chain(noise_at, timesteps, alpha_bars, start, end, count, method="slerp"):
    """Algorithms 1 to 3, line by line and one picture at a time. Index 0 of the two lists is the clean level."""
    ratio = [((1 - a) / a) ** 0.5 for a in alpha_bars]

    def invert(z):
        for t in range(len(timesteps) - 1):
            z = alpha_bars[t + 1] ** 0.5 * (z / alpha_bars[t] ** 0.5 + (ratio[t + 1] - ratio[t]) * noise_at(z, t))
        return z

    def denoise(z):
        for t in range(len(timesteps) - 1, 0, -1):
            z = alpha_bars[t - 1] ** 0.5 * (z / alpha_bars[t] ** 0.5 - (ratio[t] - ratio[t - 1]) * noise_at(z, t))
        return z

    a, b = invert(start), invert(end)
    phi = torch.arccos((a * b).sum() / (a.norm() * b.norm()))
    weight = (lambda share: torch.sin(share * phi) / torch.sin(phi)) if method == "slerp" else (lambda share: share)
    return [denoise(weight(1 - k / (count + 1)) * a + weight(k / (count + 1)) * b) for k in range(1, count + 1)]
