"""Writing each part of a pipeline as ONNX graphs, and checking them against the source on ONNX Runtime's CPU."""

import shutil
from collections.abc import Callable, Collection, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from cov_kernels import load_operators
from safetensors.torch import save_file
from torch import Tensor

from ..checks import check_choice, require
from ..devices import Precision
from ..diffusion.interpolator import Interpolator
from ..files import PathLike, replacing, write_versioned
from ..lvm.checkpoint import Checkpoint, Weights
from ..lvm.decoder import Decoder
from ..lvm.lora import Adapter
from ..lvm.tokenizer import CODEBOOK_FILE, GRID, Tokenizer
from ..parts import PARTS, Parts
from ..source import Source
from ..tuned import TASK_FILE, TaskSettings, open_adapter
from .folder import EXPORT_FILE, open_part
from .networks import ExportedNetwork
from .ort import import_onnxruntime

CPU = torch.device("cpu")
# The most that a graph's output may differ from the source's, in root mean square against the source's. The quantised
# graphs are compared with a source whose weights are rounded alike; they round their activations too.
TOLERANCES = {"fp32": 1e-3, "fp16": 3e-2, "int8": 0.15, "int4": 0.15}

Errors = dict[str, float]


def compare(name: str, found: Tensor, expected: Tensor, precision: str) -> Errors:
    error = float((found - expected).norm() / expected.norm())
    if not error <= TOLERANCES[precision]:
        raise ValueError(
            f"the exported {name} differs from its source by {error:.1e} in {precision}; nothing was written"
        )
    return {name: error}


def export_decoder(weights: Weights, adapter: Adapter | None, precision: str, folder: Path) -> Errors:
    from .llama_graph import write_llama

    config = weights.config
    folder.mkdir(parents=True)
    streamed = write_llama(weights, adapter, precision, folder / "lvm.onnx")
    content = {"part": "decoder", "precision": precision, "config": asdict(config), "streamed_bytes": streamed}
    write_versioned(folder / EXPORT_FILE, content)

    # Longer than one prefill pass, so that the second reads the cache. The two models are never in memory together.
    length, formats = min(260, config.max_positions), Precision(precision)
    tokens = torch.randint(config.vocabulary, (1, length), generator=torch.Generator().manual_seed(0))
    ops = load_operators("torch" if formats.format else "auto", CPU)
    expected = Decoder(weights, adapter, ops, formats, None).logits(tokens)
    return compare("lvm", Decoder.from_pretrained(folder, backend="onnx").logits(tokens), expected, precision)


def _export_networks(
    content: dict[str, Any],
    inputs: Mapping[str, dict[str, Tensor]],
    functions: Callable[[str], Mapping[str, Callable[..., Tensor]]],
    folder: Path,
) -> Errors:
    """`functions(precision)` gives the networks by name, and `inputs` a batch of two for each."""
    from .tracing import write_network

    precision, networks = content["precision"], functions("fp32")
    # Checked at another batch size than is traced.
    samples = {name: (first[:1], *others) for name in networks for first, *others in [inputs[name].values()]}
    expected = {name: network(*samples[name]) for name, network in networks.items()}
    networks = networks if precision == "fp32" else functions(precision)
    folder.mkdir(exist_ok=True)
    graphs = {name: write_network(network, inputs[name], folder / f"{name}.onnx") for name, network in networks.items()}
    del networks
    write_versioned(folder / EXPORT_FILE, content | {"graphs": graphs})

    _, export = open_part(Source(folder), content["part"], "onnx", CPU)
    assert export is not None
    errors: Errors = {}
    for name, wanted in expected.items():
        errors |= compare(name, ExportedNetwork(export, name)(*samples[name]), wanted, precision)
    return errors


def _noise(*shape: int) -> Tensor:
    return torch.randn(2, *shape, generator=torch.Generator().manual_seed(0))


def export_tokenizer(tokenizer: Tokenizer, folder: Path) -> Errors:
    """Always in fp32, as it always runs: a rounded latent lands on another code."""
    folder.mkdir()
    save_file({"codebook": tokenizer.codebook.contiguous()}, folder / CODEBOOK_FILE)
    pixels = _noise(3, *tokenizer.preprocess.size[::-1]).sigmoid()
    codes = (_noise(GRID, GRID).abs() * 1e6).long() % tokenizer.num_codes
    return _export_networks(
        {"part": "tokenizer", "precision": "fp32", "preprocess": asdict(tokenizer.preprocess)},
        {"vq_encoder": {"pixels": pixels}, "vq_decoder": {"codes": codes}},
        lambda _: {"vq_encoder": tokenizer.latents, "vq_decoder": tokenizer.pixels},
        folder,
    )


def export_diffusion(open_in: Callable[[str], Interpolator], precision: str, folder: Path) -> Errors:
    """`open_in(precision)` gives the model, on the torch backend."""
    opened = [open_in("fp32")]
    facts, schedule = vars(opened[0].networks), opened[0].schedule
    pixels = _noise(3, *facts["preprocess"].size[::-1]).tanh()
    latents = _noise(*facts["encode"](pixels[:1]).shape[1:])
    content = {"part": "diffusion", "precision": precision, "scheduler": schedule.config}
    content |= {
        "preprocess": asdict(facts["preprocess"]),
        "fingerprint": facts["fingerprint"],
        "stride": facts["stride"],
    }
    del facts

    def functions(precision: str) -> dict[str, Callable[..., Tensor]]:
        networks = (opened.pop() if opened else open_in(precision)).networks
        codec = (
            {} if networks.encode is torch.clone else {"vae_encoder": networks.encode, "vae_decoder": networks.decode}
        )
        return {"unet": networks.predict, **codec}

    inputs = {
        "unet": {"latents": latents, "timestep": torch.tensor(schedule.timesteps // 2)},
        "vae_encoder": {"pixels": pixels},
        "vae_decoder": {"latents": latents},
    }
    return _export_networks(content, inputs, functions, folder)


def check_export(out: Path, precision: str) -> None:
    check_choice("precision", precision, TOLERANCES)
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise ValueError(f"{out} exists and is not an empty folder; choose another")
    require("onnxscript", "onnx")
    import_onnxruntime(CPU, tensorrt=False)


def export(parts: Parts, lora: PathLike | None, wanted: Collection[str], precision: str, out: Path) -> Errors:
    """`out` appears only once every graph has passed its check. Returns how far each is from its source."""
    check_export(out, precision)
    errors: Errors = {}
    with replacing(out.resolve()) as folder:
        folder.mkdir()
        if "tokenizer" in wanted:
            tokenizer = parts.open_tokenizer(backend="torch")
            if lora is not None:
                TaskSettings.read(Source(lora)).require_codebook(tokenizer.fingerprint(), lora, parts.tokenizer)
            errors |= export_tokenizer(tokenizer, folder / "tokenizer")
        if "decoder" in wanted:
            source = Source(parts.decoder)
            checkpoint = Checkpoint(source)
            adapter = None if lora is None else open_adapter(lora, checkpoint)[1]
            errors |= export_decoder(checkpoint, adapter, precision, folder / "decoder")
            shutil.copyfile(source.require("config.json"), folder / "decoder" / "config.json")
            if adapter and (task := adapter.source.find(TASK_FILE)):
                shutil.copyfile(task, folder / "decoder" / TASK_FILE)
        if "diffusion" in wanted:
            errors |= export_diffusion(
                lambda precision: Interpolator.from_pretrained(parts.diffusion, CPU, "torch", precision),
                "fp16" if precision == "fp16" else "fp32",
                folder / "diffusion",
            )
        write_versioned(folder / "pipeline.json", {part: part for part in PARTS if part in wanted})
    return errors
