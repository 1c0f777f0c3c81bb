"""What each lossy precision costs on trained weights: KL divergence and top-1 agreement, against float32."""

import argparse
from pathlib import Path

import torch
from PIL import Image
from skimage import data

from cov_engine import Decoder, Pipeline
from cov_engine.bench.report import table
from cov_engine.lvm.config import FRAME
from cov_engine.parts import BUNDLED

PHOTOS = ("astronaut", "chelsea", "coffee", "rocket")  # No part of the bundled model has seen them.
WEIGHTS = ("fp16", "bf16", "int8", "fp8", "int4")


def bundled_sentences(device):
    """The low-light adapter's own sentences for darkened photos, and where the drawn part starts."""
    pipe = Pipeline.from_pretrained(device=device, precision="fp32")
    darker = (Image.fromarray(getattr(data, name)() // factor) for name in PHOTOS for factor in (4, 8, 16))
    results = pipe.batch(darker, "low_light")
    drawn = torch.stack([torch.from_numpy(result.tokens).flatten() for result in results])
    return torch.cat([pipe.tokenizer.encode([result.query for result in results]), drawn], 1)[:, :-1], FRAME - 1


def text_sentences(model):
    """The project's licence, as 512-token pieces."""
    from transformers import AutoTokenizer

    words = (Path(__file__).parents[1] / "LICENSE").read_text().split()
    tokens = AutoTokenizer.from_pretrained(model)(" ".join(words), return_tensors="pt").input_ids[0]
    return tokens.unfold(0, 512, 512), 0


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="a text LLaMA such as HuggingFaceTB/SmolLM2-135M (default: the bundled model)")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--backend", default="auto")
    args = parser.parse_args()
    tokens, first = text_sentences(args.model) if args.model else bundled_sentences(args.device)
    source = (args.model, None) if args.model else (BUNDLED / "lvm", BUNDLED / "tasks" / "low_light")

    def likelihoods(precision, cache=None):
        decoder = Decoder.from_pretrained(*source, args.device, args.backend, precision, None, cache)
        return decoder.logits(tokens)[:, first:].log_softmax(2)

    exact, rows = likelihoods("fp32"), []
    for precision, cache in [*((name, None) for name in WEIGHTS), ("fp16", "fp8")]:
        try:
            found = likelihoods(precision, cache)
        except ValueError as error:
            print(error)
            continue
        divergence = (exact.exp() * (exact - found)).sum(2).mean()
        agreement = (exact.argmax(2) == found.argmax(2)).float().mean()
        rows.append([precision, cache or "", f"{divergence:.2g}", f"{agreement:.1%}"])
    print(f"{args.model or 'bundled'}, {exact.shape[0] * exact.shape[1]} positions")
    print(table(("weights", "cache", "KL, nats", "top-1 agreement"), rows))


if __name__ == "__main__":
    main()
