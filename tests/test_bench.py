"""What `bench` and `profile` count and report. How fast anything is belongs in the benchmarks themselves."""

import json

import diffusers
import pytest
import torch
from PIL import Image

from cov_engine.bench.ceilings import Ceilings
from cov_engine.bench.measurement import Measurement
from cov_engine.bench.report import Report
from cov_engine.bench.roofline import Recorder
from cov_engine.cli import main

from .conftest import operators
from .helpers import llama
from .tiny_diffusion import small

CEILINGS = Ceilings("a card", 2e12, 5e14)
LAYER = 4 * 64 * 64 + 3 * 64 * 88  # Weights in one of `llama()`'s.


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    llama().save_pretrained(folder)
    return str(folder)


def test_bench_times_us_and_a_peer_and_counts_the_least_work(model, tmp_path, capsys):
    chosen = ["--work", "sentences", "--sentence", "plain", "--batch", "2", "--peers", "eager", "--repeats", "1"]
    assert main(["bench", "--model", model, *chosen, "--device", "cpu", "--json", "--out", str(tmp_path)]) == 0
    report = json.loads(capsys.readouterr().out)
    assert json.loads((tmp_path / "bench.json").read_text()) == {"version": 1, **report}
    assert Image.open(tmp_path / "bench.png").width == 1000
    peer, ours = report["measurements"]
    assert (peer["engine"], ours["engine"], peer["batch"]) == ("transformers eager", "cov_engine", 2)
    assert ours["seconds"] == [pytest.approx(sum(ours["stages"].values()))]
    weights, cache = 2 * LAYER + 203 * 64, (512 + 2 * (256 + 128)) * 2 * 2 * 64
    moved = ours["bytes_per_second"] * 2 * ours["stages"]["generate"]
    assert moved == pytest.approx(256 * 4 * (weights + cache), rel=0.06)  # The backend pads its weights.
    assert ours["flops_per_second"] * 2 * ours["stages"]["prefill"] == pytest.approx(2 * 2 * LAYER * 1024)


def test_the_table_sets_peers_against_ours_and_labels_the_papers_card():
    peer = Measurement("plain", "lvm-7b", "bf16", "transformers eager", [5.0, 6.0, 9.0])
    ours = Measurement(
        "plain", "lvm-7b", "int8", "cov_engine", [1.5], 1, {"prefill": 0.02}, 7e9, 1.7e12, 3e14, (0.504, "an H20")
    )
    lines = Report(CEILINGS, [peer, ours], {"diffusers": "no memory"}).text().splitlines()
    header, _, first, second = ([cell.strip() for cell in line.split("|")[6:-1]] for line in lines[2:6])
    assert dict(zip(header, first, strict=True)) == {
        **{"ms each": "1500", "spread": "", "time against ours": "", "stages": "prefill 20.0"},
        **{"bandwidth": "85%", "matmul": "60%", "peak GB": "7.0", "the paper": "504 on an H20"},
    }
    assert second[:3] == ["6000", "5000 to 9000", "4.00x"]
    assert lines[-1] == "diffusers failed: no memory"


def test_profile_writes_a_trace_with_stages_and_a_roofline_for_each_step(model, tmp_path, monkeypatch):
    monkeypatch.setattr(Ceilings, "measure", lambda _: Ceilings("a card", 1e9, 1e10))
    assert main(["profile", "--model", model, "--device", "cpu", "--window", "32", "--out", str(tmp_path)]) == 0
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert {"prefill", "generate"} <= {event.get("name") for event in events}
    kernels = {each["name"]: each for each in json.loads((tmp_path / "kernels.json").read_text())["kernels"]}
    assert sum(each["calls"] for each in kernels.values()) == 2 * 5 + 2
    down = kernels["project_back 88 to 64"]
    assert (down["bound"], down["least_seconds"]) == ("arithmetic", pytest.approx(2 * 2 * 32 * 88 * 64 / 1e10))


def test_pytorchs_own_kernels_are_counted_and_views_are_not():
    recorder, x, filters = Recorder(operators("torch")), torch.randn(2, 3, 9, 9), torch.randn(5, 3, 3, 3)
    with recorder:
        y = torch.nn.functional.conv2d(x, filters).flatten(1)
        recorder.as_operators().add_bias(y, None, y[0])
    assert list(recorder.calls) == ["convolution 2x3x9x9 5x3x3x3", "add_bias 2x245"]
    (call,) = recorder.calls["convolution 2x3x9x9 5x3x3x3"]
    assert (call.flops, call.moved) == (2 * 27 * y.numel(), x.nbytes + filters.nbytes + y.nbytes)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["bench", "--precision", "int3"], "precision='int3'"),
        (["bench", "--batch", "0"], "--batch must be"),
        (["bench", "--sentence", "cov2"], "has a context of 1024"),
        (["profile", "--window", "65"], "--window must be"),
    ],
)
def test_bad_options_are_refused_before_any_work(model, capsys, arguments, message):
    assert main([*arguments, "--model", model]) == 2
    assert message in capsys.readouterr().err


def test_a_chain_can_be_profiled(tmp_path, monkeypatch):
    def tiny(device, dtype):
        blocks = small(("CrossAttnDownBlock2D", "CrossAttnUpBlock2D"), 8) | {"cross_attention_dim": 8}
        vae = diffusers.AutoencoderKL(**small(("DownEncoderBlock2D", "UpDecoderBlock2D"), 8))
        unet = diffusers.UNet2DConditionModel(8, attention_head_dim=1, **blocks)
        return *(each.requires_grad_(False).eval() for each in (unet, vae)), torch.randn(1, 3, 8)

    for module in ("models", "profiling"):
        monkeypatch.setattr(f"cov_engine.bench.{module}.stable_diffusion", tiny)
    monkeypatch.setattr(Ceilings, "measure", lambda _: CEILINGS)
    assert main(["profile", "--work", "chain", "--device", "cpu", "--out", str(tmp_path)]) == 0
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert {"encode", "invert", "denoise", "decode"} <= {event.get("name") for event in events}
    kernels = {each["name"]: each["calls"] for each in json.loads((tmp_path / "kernels.json").read_text())["kernels"]}
    assert (kernels["layer_norm 2x4096x8"], kernels["geglu 2x4096x64"]) == (3 * 4, 4)
