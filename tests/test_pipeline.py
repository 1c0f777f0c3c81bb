import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from peft import PeftModel
from PIL import Image
from transformers import AutoModelForCausalLM

from cov_engine import Chain, Interpolator, Pipeline
from cov_engine.parts import BUNDLED
from cov_engine.tasks import TASKS

from .helpers import darken, photo, pixels, psnr
from .tiny_diffusion import edit_json

CAT, CUP = photo("chelsea"), photo("coffee", (90, 140))
DARK = darken(CAT)


def test_the_bundled_model_brightens_a_photo_on_the_native_kernels(pipe):
    result = pipe(DARK, task="low_light")
    assert (pipe.backend, sorted(pipe.tasks)) == ("cpu", sorted(TASKS))
    assert (result.image.size, result.tokens.shape) == (DARK.size, (2, 256))
    assert [frame.size for frame in result.frames] == [(128, 128)] * 2
    brightness = [pixels(frame).mean() for frame in result.chain.frames]
    assert brightness == sorted(brightness)
    assert psnr(result.image, CAT) > 20
    assert set(result.timings) == {"examples", "encode", "prefill", "generate", "decode"}


def test_its_tokens_are_those_of_transformers_and_peft():
    pipe = Pipeline.from_pretrained(device="cpu", precision="fp32")
    tokens = torch.tensor(pipe(DARK, task="low_light").tokens).flatten()
    base = AutoModelForCausalLM.from_pretrained(BUNDLED / "lvm", dtype=torch.float32)
    with torch.no_grad():
        sentence = torch.cat([pipe.tokenizer.encode([DARK])[0], tokens])[None]
        logits = PeftModel.from_pretrained(base, BUNDLED / "tasks" / "low_light")(sentence).logits[0, 255:-1]
    assert (logits.max(1).values - logits.gather(1, tokens[:, None])[:, 0]).max() < 1e-3


def test_low_light_on_held_out_real_scenes(pipe, data):
    from recipes.bundled.data import split_lol

    dark, bright = zip(*split_lol(data)["test"].values(), strict=True)
    results = pipe.batch(dark, task="low_light")
    assert np.mean([psnr(result.image, truth) for result, truth in zip(results, bright, strict=True)]) >= 18.9


@pytest.mark.parametrize("count", [0, 1, 2])
def test_a_users_example_sets_the_task(pipe, count):
    result = pipe(DARK, examples=[(darken(CUP), CUP)], num_intermediates=count)
    assert len(result.frames) == count + 1
    assert psnr(result.image, CAT) > psnr(DARK, CAT) + 8


def test_a_pairs_chain_is_built_once_and_equals_interpolate(pipe, monkeypatch):
    built, batch = [], Interpolator.batch
    monkeypatch.setattr(Interpolator, "batch", lambda *args, **options: built.append(1) or batch(*args, **options))
    from_pair = pipe(DARK, examples=[(CAT, CUP)])
    chain = pipe.interpolate(np.asarray(CAT), CUP.copy())
    assert np.array_equal(pipe(DARK, examples=[chain]).tokens, from_pair.tokens)
    chain.frames[1].paste("red", (0, 0, 128, 128))
    assert np.array_equal(pipe(DARK, examples=[(CAT, CUP)]).tokens, from_pair.tokens)
    assert len(built) == 1


def test_batch_window_threads_and_other_tasks_change_no_answer(pipe):
    queries, options = [DARK, darken(CUP), CAT], {"temperature": 0.8, "top_k": 50, "seed": 3}
    alone = [pipe(query, "low_light", window=1, **options) for query in queries]
    with ThreadPoolExecutor(3) as pool:
        calls = [
            pool.submit(pipe.batch, queries, task, batch_size=2, **options) for task in ("edge", "low_light", "depth")
        ]
    for one, together in zip(alone, calls[1].result(), strict=True):
        assert np.array_equal(one.tokens, together.tokens)
        assert one.image == together.image
    wide = pipe(DARK, "low_light", window=32, **options)
    assert np.array_equal(wide.tokens, alone[0].tokens)
    assert wide.passes < alone[0].passes == 512
    assert not np.array_equal(pipe(DARK, "low_light", **options | {"seed": 4}).tokens, wide.tokens)
    assert pipe.batch([], "low_light") == []


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "give examples"),
        ({"task": "sharpen"}, "'sharpen' is not one of: .*low_light"),
        ({"task": "pose", "num_intermediates": 2}, "tuned with num_intermediates=1, not 2"),
        (
            {"examples": [(CAT, CUP)] * 2},
            "3072 positions.*1 example with up to 2 intermediates; 2 examples with up to 0",
        ),
        ({"examples": (CAT, CUP), "num_intermediates": 0}, "pairs"),
        ({"examples": [Chain([CAT, CUP])], "num_intermediates": 1}, r"have \[0\] intermediates"),
        ({"task": "low_light", "temperature": -1}, "temperature.*-1"),
        ({"task": "low_light", "window": 0}, "window.*0"),
    ],
)
def test_bad_calls_are_refused_before_any_work(pipe, monkeypatch, options, message):
    monkeypatch.setattr(pipe, "_chains", None)
    with pytest.raises(ValueError, match=message):
        pipe(DARK, **options)


def test_bad_models_are_refused(tmp_path):
    for options, message in (
        ({"precision": "int3"}, "int3"),
        ({"device": "tpu"}, "tpu"),
        ({"model": tmp_path}, "its tokenizer"),
    ):
        with pytest.raises(ValueError, match=message):
            Pipeline.from_pretrained(**options)
    shutil.copytree(BUNDLED / "tasks" / "edge", tmp_path / "edge")
    for change, message in (({"tokenizer": "0123"}, "another codebook"), ({"version": 2}, "format version 2")):
        edit_json(tmp_path / "edge" / "task.json", **change)
        with pytest.raises(ValueError, match=message):
            Pipeline.from_pretrained(lora=tmp_path / "edge")


def test_a_plain_peft_folder_is_the_default_task(pipe, tmp_path):
    shutil.copytree(BUNDLED / "tasks" / "low_light", tmp_path / "mine", ignore=shutil.ignore_patterns("task.json"))
    mine = Pipeline.from_pretrained(BUNDLED / "lvm", BUNDLED / "diffusion" / "vqvae", tmp_path / "mine", device="cpu")
    assert mine.tasks == ("mine",)
    assert np.array_equal(mine(DARK, num_intermediates=1).tokens, pipe(DARK, "low_light").tokens)
    assert len(mine(DARK).frames) == 3


def test_loading_and_calling_leave_torchs_random_state_alone():
    before = torch.get_rng_state()
    Pipeline.from_pretrained(device="cpu")(Image.new("L", (1, 1)), examples=[(CAT, CUP)], temperature=1)
    assert torch.equal(torch.get_rng_state(), before)


def test_import_loads_no_heavy_library():
    subprocess.run([sys.executable, "-c", "import sys, cov_engine.cli; assert 'torch' not in sys.modules"], check=True)


def test_the_bundled_model_is_under_20_mb():
    assert sum(path.stat().st_size for path in BUNDLED.rglob("*")) < 20_000_000


@settings(max_examples=12, derandomize=True, deadline=None)
@given(
    st.sampled_from(list(TASKS)),
    st.integers(-(2**63), 2**63),
    st.sampled_from([0, 0.5, 1.2]),
    st.integers(2, 64),
    st.integers(1, 3),
)
def test_any_window_gives_the_tokens_of_plain_decoding(pipe, task, seed, temperature, window, batch):
    queries, options = [DARK, CAT, CUP][:batch], {"seed": seed, "temperature": temperature, "top_p": 0.95}
    plain = pipe(queries[-1], task, window=1, **options)
    assert np.array_equal(pipe.batch(queries, task, window=window, **options)[-1].tokens, plain.tokens)
