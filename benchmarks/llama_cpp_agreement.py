"""How often int8 and int4 pick the 16-bit model's next token, beside llama.cpp's Q8_0 and Q4_0.

"Q8_0 rounding" is the strictest peer: only the layers' matrices are rounded, and all arithmetic stays float32.
llama.cpp itself also rounds the two tables and every activation.
"""

import argparse
import tempfile
from pathlib import Path

import gguf
import torch
from cov_kernels import load_operators
from llama_cpp_peer import TYPES, Peer, write_ggufs
from transformers import AutoTokenizer

from cov_engine import Decoder, Pipeline
from cov_engine.bench.report import table
from cov_engine.devices import Precision
from cov_engine.images import list_images
from cov_engine.lvm.checkpoint import Checkpoint
from cov_engine.source import Source

LENGTH = 512


class Rounded(Checkpoint):
    def __init__(self, source, name):
        super().__init__(source)
        self._kind = gguf.GGMLQuantizationType[name]

    def _round(self, tensor):
        return torch.from_numpy(gguf.dequantize(gguf.quantize(tensor.float().numpy(), self._kind), self._kind))

    def read(self, names):
        tensors = zip(names, super().read(names), strict=True)
        return [self._round(tensor) if name.endswith("_proj.weight") else tensor for name, tensor in tensors]


def sentences(args):
    if args.text:
        ids = AutoTokenizer.from_pretrained(args.model)(args.text.read_text(), return_tensors="pt").input_ids[0]
        return ids[: min(args.count, len(ids) // LENGTH) * LENGTH].view(-1, LENGTH)
    tokenizer = Pipeline.from_pretrained(device="cpu").tokenizer
    return torch.cat([tokenizer.encode(list_images(folder)[-args.count :]) for folder in args.pairs], 1)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a LLaMA's folder or hub name")
    given = parser.add_mutually_exclusive_group(required=True)
    given.add_argument("--text", type=Path, help="for a language model")
    given.add_argument("--pairs", type=Path, nargs=2, help="folders of sources and targets, for the bundled model")
    parser.add_argument("--count", type=int, default=16, help=f"sentences of {LENGTH} tokens")
    args = parser.parse_args()
    tokens, source, ops = sentences(args), Source(args.model), load_operators("cpu", torch.device("cpu"))

    def ours(weights, precision):
        return Decoder(weights, None, ops, Precision(precision), None)

    exact = ours(Checkpoint(source), None)
    expected, rows = [exact.logits(row[None]).log_softmax(2) for row in tokens], []

    def compare(name, engine):
        same = divergence = 0
        for row, wanted in zip(tokens, expected, strict=True):
            found = engine.logits(row[None]).log_softmax(2)
            same += int((found.argmax(2) == wanted.argmax(2)).sum())
            divergence += float((wanted.exp() * (wanted - found)).sum())
        rows.append([name, f"{same / tokens.numel():.2%}", f"{divergence / tokens.numel():.2g}"])

    with tempfile.TemporaryDirectory() as folder:
        write_ggufs(Checkpoint(source), Path(folder))
        compare("llama.cpp F16", Peer(Path(folder) / "F16.gguf"))
        for precision, name in zip(("int8", "int4"), TYPES, strict=True):
            compare(f"cov_engine {precision}", ours(Checkpoint(source), precision))
            compare(f"{name} rounding", ours(Rounded(source, name), "fp32"))
            compare(f"llama.cpp {name}", Peer(Path(folder) / f"{name}.gguf"))
    print(f"{args.model}, {tokens.numel()} positions\n\n{table(['engine', 'same top-1', 'KL'], rows)}")


if __name__ == "__main__":
    main()
