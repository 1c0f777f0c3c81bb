import diffusers
import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import transforms

from cov_engine import Pipeline, Tokenizer

from .helpers import llama, photo, pixels
from .tiny_diffusion import edit_json, levels_of, pixel_model, signed, small
from .tiny_vqgan import Vqgan

OFFICIAL = {
    "lvm": lambda image: image.resize((256, 256)),
    "delvm": transforms.Compose([transforms.Resize(256), transforms.CenterCrop(256)]),
}


@pytest.fixture(scope="module")
def vqgan(tmp_path_factory):
    torch.manual_seed(0)
    model = Vqgan()
    return model, model.save(tmp_path_factory.mktemp("vqgan"))


@pytest.mark.parametrize("family", OFFICIAL)
def test_the_published_layout_gives_the_same_codes_and_pixels(vqgan, family):
    (model, folder), image = vqgan, photo(size=(451, 300))
    tokenizer, expected = (
        Tokenizer.from_pretrained(folder, family),
        model.encode(transforms.ToTensor()(OFFICIAL[family](image))[None]),
    )
    assert len(expected.unique()) > 10
    assert torch.equal(tokenizer.encode([image]), expected)
    levels = (model.decode(expected)[0].permute(1, 2, 0).clamp(0, 1) * 255).numpy()
    assert np.abs(pixels(tokenizer.decode(expected)[0]) + 0.5 - levels).max() < 0.51  # Truncated, not rounded.


@pytest.mark.parametrize("size", [(257, 300), (1001, 333), (40, 31)])
def test_delvm_crops_as_torchvision_does(vqgan, size):
    preprocess = Tokenizer.from_pretrained(vqgan[1], "delvm").preprocess
    assert np.array_equal(preprocess.resize(photo(size=size)), OFFICIAL["delvm"](photo(size=size)))


def test_a_diffusers_folder_equals_diffusers(tmp_path):
    model = diffusers.VQModel(num_vq_embeddings=50, **small(("DownEncoderBlock2D", "UpDecoderBlock2D"), 8, 8))
    model.requires_grad_(False).quantize.embedding.weight.normal_(0, 0.3)
    model.save_pretrained(tmp_path)
    tokenizer, latents = Tokenizer.from_pretrained(tmp_path), model.encode(signed(photo(), 32).float()).latents
    codes = tokenizer.encode([photo()])
    assert torch.equal(codes[0], model.quantize(latents)[2][2])
    assert np.abs(pixels(tokenizer.decode(codes)[0]) - levels_of(model.decode(latents).sample)).max() < 0.51
    with pytest.raises(ValueError, match="code 50 is outside"):
        tokenizer.decode(torch.full((1, 256), 50))


def test_a_missing_weight_is_refused(vqgan, tmp_path):
    model = vqgan[0]
    model.save(tmp_path)
    torch.save({k: v for k, v in model.weights.items() if k != "decoder.conv_out.bias"}, tmp_path / "pytorch_model.bin")
    with pytest.raises(ValueError, match=r"lacks the weights decoder\.conv_out\.bias"):
        Tokenizer.from_pretrained(tmp_path)


def test_a_delvm_pipeline_crops_and_puts_the_answer_where_the_crop_was(vqgan, tmp_path):
    llama(attention_bias=True, max_position_embeddings=2048).save_pretrained(tmp_path / "lvm")
    edit_json(tmp_path / "lvm" / "config.json", model_type="internlm")
    pixel_model(tmp_path / "diffusion")
    pipe = Pipeline.from_pretrained(tmp_path / "lvm", vqgan[1], diffusion=tmp_path / "diffusion", device="cpu")
    query = photo(size=(100, 60))
    result = pipe(query, examples=[(query, Image.new("RGB", (100, 60)))], num_intermediates=1)
    assert np.array_equal(result.query, OFFICIAL["delvm"](query))
    assert result.tokens.max() < 200
    assert np.array_equal(pixels(result.image)[:, 20:80], result.frames[-1].resize((60, 60)))
    assert not pixels(result.image)[:, np.r_[:20, 80:100]].any()
