"""Load time, speed and the process's peak memory for a float16 checkpoint that is read from disk. Needs Linux.

The checkpoint has random weights. It is written a shard at a time, and dropped from the page cache before loading.
"""

import argparse
import json
import os
import time
from pathlib import Path

import torch
from safetensors.torch import save_file

from cov_engine import Decoder
from cov_engine.bench.measurement import take_peak_bytes
from cov_engine.bench.models import new_prompts, open_weights
from cov_engine.bench.sentences import SENTENCES
from cov_engine.lvm.config import SHAPES
from cov_engine.lvm.sampling import Sampling

CPU = torch.device("cpu")
SHARDS = 32


def write_shards(shape, folder):
    weights, config = open_weights(shape, CPU), SHAPES[shape]
    files = {name: f"{index % SHARDS}.safetensors" for index, name in enumerate(config.shapes())}
    folder.mkdir(parents=True)
    for file in set(files.values()):
        save_file({name: weights.read([name])[0].half() for name in files if files[name] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    sizes = {"num_attention_heads": config.heads, "num_hidden_layers": config.layers}
    (folder / "config.json").write_text(json.dumps({"model_type": "llama", **sizes}))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="written if it does not exist: 13 GB for lvm-7b")
    parser.add_argument("--shape", default="lvm-7b", choices=SHAPES)
    parser.add_argument("--precision", default="int8")
    parser.add_argument("--sentence", default="plain", choices=SENTENCES)
    args = parser.parse_args()
    if not args.folder.exists():
        write_shards(args.shape, args.folder)
    for path in args.folder.iterdir():
        with path.open("rb") as file:
            os.fsync(file)
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    started, sentence = time.perf_counter(), SENTENCES[args.sentence]
    decoder = Decoder.from_pretrained(args.folder, precision=args.precision)
    print(f"loaded in {time.perf_counter() - started:.1f} s, peak {take_peak_bytes(CPU) / 1e9:.2f} GB", flush=True)
    run = decoder.run(new_prompts(sentence, 1, decoder.num_codes), sentence.new, Sampling(), 1)
    seconds = f"prefill {run.prefill_seconds:.1f} s, decoding {run.decode_seconds:.1f} s"
    print(f"{sentence.prompt} + {sentence.new} tokens: {seconds}, peak {take_peak_bytes(CPU) / 1e9:.2f} GB")


if __name__ == "__main__":
    main()
