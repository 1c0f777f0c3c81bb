import json
import os
import re
import shlex
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from peft import PeftModel
from PIL import Image, ImageOps
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from cov_engine import Decoder, Pipeline
from cov_engine.parts import BUNDLED
from cov_engine.training import loop
from cov_engine.training.objective import NextCode
from cov_engine.training.rollout import with_own_frames
from cov_engine.training.sentences import draw_sentences, labels_of
from cov_engine.training.shards import ShardWriter, read_shards

from .helpers import greedy, llama, photo, pixels, relative_error
from .test_cli import run
from .test_lora import tune
from .tiny_diffusion import edit_json, pixel_model

QUICK = ("--steps", 4, "--batch-size", 3, "--rank", 4, "--alpha", 8, "--examples", 0, "--no-bf16", "--no-own-frames")


def write_pairs(folder, count, names=("sources", "targets"), start=0):
    for number in range(start, start + count):
        image = photo(("chelsea", "coffee", "astronaut")[number % 3], (96, 96)).rotate(90 * (number // 3))
        for name, picture in zip(names, (image, ImageOps.invert(image)), strict=True):
            (folder / name).mkdir(parents=True, exist_ok=True)
            picture.save(folder / name / f"{number}.png")
    return folder


def prepare(pairs, out, *options):
    return run("prepare", pairs, "--task", "low_light", "--steps", 2, "--out", out, "--device", "cpu", *options)


def interrupt(monkeypatch, owner, name, after):
    """Ctrl-C as soon as `owner.name` has been called so many times."""
    original, calls = getattr(owner, name), []

    def counted(*arguments):
        calls.append(original(*arguments))
        if len(calls) == after:
            raise KeyboardInterrupt
        return calls[-1]

    monkeypatch.setattr(owner, name, counted)


def adapter_of(folder):
    weights = load_file(folder / "adapter_model.safetensors")
    return torch.cat([weights[name].flatten().float() for name in sorted(weights) if "lora_B" in name])


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shards")
    assert prepare(write_pairs(folder, 5), folder / "out") == 0
    return folder / "out"


@pytest.fixture(scope="module")
def adapter(shards, tmp_path_factory):
    out = tmp_path_factory.mktemp("adapter")
    assert run("train", shards, *QUICK, "--out", out) == 0
    return out


def test_shards_hold_the_chains_that_the_pipeline_builds(shards, pipe):
    manifest, codes = read_shards([shards], pipe.tokenizer)
    chain = pipe.interpolate(shards.parent / "sources" / "3.png", shards.parent / "targets" / "3.png", 2, 2)
    assert (manifest.task, codes.shape) == ("low_light", (5, 4, 256))
    assert (codes[3] == pipe.tokenizer.encode(chain.frames)).float().mean() > 0.99  # Batches round differently.


def test_prepare_resumes_with_nothing_lost_or_doubled(tmp_path, pipe, monkeypatch, capsys):
    pairs, options = write_pairs(tmp_path, 5), ("--crops", 22, "--method", "rgb", "--intermediates", 1)
    (pairs / "targets" / "1.png").write_text("broken")
    (pairs / "sources" / "1.png").rename(pairs / "sources" / "1.PNG")
    photo().save(pairs / "sources" / "alone.png")
    assert prepare(pairs, tmp_path / "whole", *options) == 0
    assert re.search(r"alone.png: no target.*1.png: it is not an image", capsys.readouterr().err, re.DOTALL)
    interrupt(monkeypatch, ShardWriter, "write", after=1)
    assert prepare(pairs, tmp_path / "broken", *options) == 130
    (tmp_path / "broken" / ".cov-engine-partial-0.safetensors").write_text("a shard that a kill cut short")
    assert prepare(pairs, tmp_path / "broken", *options) == 0
    assert "3 pairs added, 1 there already" in capsys.readouterr().out
    whole, resumed = (read_shards([tmp_path / name], pipe.tokenizer)[1] for name in ("whole", "broken"))
    assert not list(tmp_path.rglob("*partial*"))
    assert len(whole) == 4 * 22
    assert torch.equal(whole, resumed)


def test_shards_refuse_other_settings_models_and_versions(tmp_path, capsys):
    pairs, out = write_pairs(tmp_path, 2), tmp_path / "out"
    pixel_model(tmp_path / "other")
    assert prepare(pairs, out) == 0
    assert prepare(pairs, out, "--method", "linear") == 2
    assert prepare(pairs, out, "--diffusion", tmp_path / "other") == 2
    for change in ({"tokenizer": "0123"}, {"version": 2}):
        edit_json(out / "shards.json", **change)
        assert run("train", out, "--out", tmp_path / "adapter") == 2
    assert re.search("with chains.*with denoiser.*with tokenizer 0123.*version 2", capsys.readouterr().err, re.DOTALL)


def test_the_loss_is_transformers_loss_on_the_drawn_frames_alone():
    model, chains = llama(max_position_embeddings=2048), torch.randint(203, (2, 3, 256))
    sentences = draw_sentences(np.random.default_rng(0), chains, np.array([0, 1]), 1)
    assert torch.equal(sentences[:, 0], chains.flip(0))
    inputs = sentences.flatten(1)
    expected = model(inputs, labels=inputs.where(torch.arange(1536) >= 1024, -100)).loss
    assert relative_error(NextCode(model, torch.randn(203, 2))(inputs, labels_of(sentences)), expected) < 1e-6


def test_the_adapter_opens_in_peft_and_gives_our_logits(adapter):
    tokens = torch.randint(4096, (1, 300))
    base = AutoModelForCausalLM.from_pretrained(BUNDLED / "lvm", dtype=torch.float32).requires_grad_(False)
    before, expected = base(tokens).logits, PeftModel.from_pretrained(base, adapter)(tokens).logits
    assert relative_error(before, expected) > 1e-3
    assert (
        relative_error(Decoder.from_pretrained(BUNDLED / "lvm", adapter, precision="fp32").logits(tokens), expected)
        < 1e-4
    )
    assert {path.name for path in adapter.iterdir()} == {
        "adapter_config.json",
        "adapter_model.safetensors",
        "task.json",
        "loss.png",
    }


def test_stored_examples_are_the_prompt(shards, tmp_path):
    options = ("--preset", "s5", "--steps", 1, "--batch-size", 1, "--out", tmp_path)
    assert run("train", shards, *options) == 0
    pipe = Pipeline.from_pretrained(lora=tmp_path, device="cpu")
    (chain,) = json.loads((tmp_path / "task.json").read_text())["examples"]
    codes = torch.tensor([[int(code) for code in frame.split()] for frame in chain])
    assert any(torch.equal(codes, each) for each in read_shards([shards], pipe.tokenizer)[1].long())
    prompt = torch.cat([codes, pipe.tokenizer.encode([photo()])]).view(1, -1)
    assert np.array_equal(pipe(photo()).tokens.ravel(), pipe.decoder.generate(prompt, 768)[0])


def test_a_resumed_run_ends_bit_for_bit_as_an_unbroken_one(shards, tmp_path, monkeypatch, capsys):
    options = (*QUICK, "--own-frames", "--dropout", 0.1, "--save-every", 2, "--batch-size", 2)
    assert run("train", shards, *options, "--out", tmp_path / "whole") == 0
    interrupt(monkeypatch, loop, "_accumulate", after=3)
    assert run("train", shards, *options, "--out", tmp_path / "broken") == 130
    assert run("train", shards, *options, "--seed", 1, "--out", tmp_path / "broken") == 2
    assert run("train", shards, *options, "--out", tmp_path / "broken") == 0
    assert torch.equal(adapter_of(tmp_path / "whole"), adapter_of(tmp_path / "broken"))
    assert run("train", shards, *options, "--out", tmp_path / "whole") == 2
    assert re.search("unfinished run with seed 0, not 1.*finished adapter", capsys.readouterr().err, re.DOTALL)


def assert_same_training(found, expected):
    assert (adapter_of(found) - adapter_of(expected)).norm() < 0.01 * adapter_of(expected).norm()


def test_accumulation_and_checkpointing_change_no_gradient(shards, adapter, tmp_path):
    assert run("train", shards, *QUICK, "--micro-batch", 2, "--gradient-checkpointing", "--out", tmp_path) == 0
    assert_same_training(tmp_path, adapter)


def test_two_processes_train_what_one_does(shards, adapter, tmp_path):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    launch = [sys.executable, "-m", "accelerate.commands.launch", "--multi_gpu", "--num_processes", 2]
    launch += ["--main_process_port", port, "-m", "cov_engine", "train", shards, *QUICK, "--out", tmp_path]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    done = subprocess.run(list(map(str, launch)), env=environment, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr[-3000:]
    assert_same_training(tmp_path, adapter)


def test_the_guides_commands_lead_from_folders_to_a_prediction(tmp_path, monkeypatch):
    guide = (Path(__file__).parents[1] / "docs" / "tuning.md").read_text()
    commands = re.findall(r"^cov-engine (.*)$", guide.split("\n## ")[1], re.MULTILINE)
    assert [command.split()[0] for command in commands] == ["prepare", "train", "eval", "predict"]
    monkeypatch.chdir(tmp_path)
    write_pairs(tmp_path / "photos" / "train", 4, ("dark", "bright"))
    write_pairs(tmp_path / "photos" / "test", 2, ("dark", "bright"), start=4)
    for command in commands:
        assert run(*shlex.split(command), *(("--steps", 3) if command.startswith(("train", "prepare")) else ())) == 0

    errors = []
    for name in ("4.png", "5.png"):
        answer = Pipeline.from_pretrained(lora="adapters/night")(f"photos/test/dark/{name}")
        assert np.array_equal(Image.open(f"answers/{name}"), answer.image)
        errors.append(
            np.mean(
                (pixels(answer.frames[-1]) - pixels(Image.open(f"photos/test/bright/{name}").resize((128, 128)))) ** 2
            )
        )
    report = json.loads(Path("report/scores.json").read_text())
    assert report["scores"]["model"]["psnr"] == pytest.approx(np.mean(10 * np.log10(255**2 / np.array(errors))))
    assert list(report["scores"]) == ["model", "copy of the input", "mean target"]
    assert Image.open("report/sheet.png").size == (5 * 128, 2 * 128)


def test_own_frames_are_the_tuned_models_greedy_codes(tmp_path):
    model, sentences = (
        tune(llama(attention_bias=True), tmp_path, target_modules="all-linear"),
        torch.randint(203, (2, 30)),
    )
    with torch.autocast("cpu", torch.bfloat16):
        found = with_own_frames(model, sentences, 6, 150)
    assert torch.equal(found, torch.cat([sentences[:, :24], greedy(model, sentences[:, :24], 6, 150)], 1))


def test_the_distance_term_equals_its_definition():
    model, codebook, sentences = llama(), 3 * torch.randn(203, 4), torch.randint(203, (2, 1, 2, 256))
    inputs, labels = sentences.flatten(1), labels_of(sentences)
    squares = torch.cdist(codebook, codebook).double().square() / codebook.var(0).sum()
    expected = (model(inputs).logits[:, 255:-1].softmax(2) * squares[inputs[:, 256:]]).sum(2).mean(1)
    added = NextCode(model, codebook, distance_weight=2)(inputs, labels) - NextCode(model, codebook)(inputs, labels)
    assert relative_error(added, 2 * (1 + expected / 0.02).log().mean()) < 1e-5
