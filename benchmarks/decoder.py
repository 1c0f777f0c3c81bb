"""The decoder beside transformers' float32 `generate`: the same checkpoint, prompts and threads, in one run.

Each side runs in a process of its own, so that its memory can be read. Every repeat has a new prompt, so nothing is
cached from an earlier call.
"""

import argparse
import json
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import torch
from safetensors.torch import save_file

from cov_engine import Decoder
from cov_engine.devices import DTYPES
from cov_engine.lvm.checkpoint import RandomWeights
from cov_engine.lvm.config import SHAPES


def write_checkpoint(args):
    config = SHAPES[args.shape]
    weights, dtype = RandomWeights(config, torch.device("cpu"), 0), DTYPES[args.precision]
    save_file({name: weights.read([name])[0].to(dtype) for name in config.shapes()}, args.folder / "model.safetensors")
    settings = {
        "model_type": "llama",
        "hidden_size": config.hidden,
        "intermediate_size": config.mlp,
        "num_attention_heads": config.heads,
        "num_hidden_layers": config.layers,
        "vocab_size": config.vocabulary,
        "max_position_embeddings": config.max_positions,
        "eos_token_id": None,
    }
    (args.folder / "config.json").write_text(json.dumps(settings))
    return {}


def measure(args, load):
    before = psutil.Process().memory_info().rss
    generate, seconds = load(), []
    torch.manual_seed(0)
    generate(torch.randint(8192, (1, 8)), 2)
    for _ in range(args.repeats):
        prompt = torch.randint(8192, (1, args.prompt))
        started = time.perf_counter()
        generate(prompt, args.new).cpu()
        seconds.append(time.perf_counter() - started)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return {
        "seconds": statistics.median(seconds),
        "range": [min(seconds), max(seconds)],
        "added_mb": (peak - before) / 1e6,
    }


def ours(args):
    def load():
        decoder = Decoder.from_pretrained(args.folder, device=args.device)
        return lambda prompt, count: decoder.generate(prompt, count, window=1)

    return measure(args, load)


def transformers(args):
    from transformers import LlamaForCausalLM

    def load():
        model = LlamaForCausalLM.from_pretrained(args.folder, dtype=torch.float32).to(args.device)
        return lambda prompt, count: model.generate(
            prompt.to(args.device), max_new_tokens=count, do_sample=False, cache_implementation=args.peer_cache
        )

    return measure(args, load)


def main():
    roles = {"write": write_checkpoint, "ours": ours, "transformers": transformers}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", default="lvm-300m", choices=SHAPES)
    parser.add_argument("--precision", default="fp16", choices=DTYPES)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--prompt", type=int, default=768)
    parser.add_argument("--new", type=int, default=256)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--role", choices=roles, help=argparse.SUPPRESS)
    parser.add_argument("--folder", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("--peer-cache", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.role:
        print(json.dumps(roles[args.role](args)))
        return

    with tempfile.TemporaryDirectory() as folder:

        def run(role, *more):
            command = [sys.executable, *sys.argv, "--role", role, "--folder", folder, *more]
            return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)

        run("write")
        results = {"cov_engine": run("ours")}
        results |= {
            f"transformers, {cache} cache": run("transformers", "--peer-cache", cache)
            for cache in ("dynamic", "static")
        }

    config, size = SHAPES[args.shape], DTYPES[args.precision].itemsize
    cache = 2 * config.layers * config.key_heads * config.head_size * (args.prompt + args.new)
    needed = (sum(torch.Size(shape).numel() for shape in config.shapes().values()) + cache) * size / 1e6
    mine = results["cov_engine"]
    print(
        f"{args.shape}, {args.prompt} + {args.new} tokens, {torch.get_num_threads()} threads, median of {args.repeats}"
    )
    for name, each in results.items():
        low, high = each["range"]
        print(f"{name:28}{each['seconds']:7.2f} s ({low:.2f} to {high:.2f}) {each['seconds'] / mine['seconds']:5.2f}x")
    print(f"cov_engine added {mine['added_mb']:.0f} MB, {mine['added_mb'] / needed:.2f}x the weights and cache")


if __name__ == "__main__":
    main()
