"""`prepare` beside a diffusers loop that takes one pair at a time, with the same models, steps and pictures."""

import argparse
import dataclasses
import tempfile
import time
from pathlib import Path

import psutil
import torch
from diffusers import DDIMInverseScheduler, DDIMScheduler, LDMPipeline
from PIL import Image

from cov_engine.chain_maker import ChainMaker
from cov_engine.diffusion.settings import ChainSettings
from cov_engine.parts import Parts
from cov_engine.tasks.datasets import Dataset
from cov_engine.training.prepare import prepare


@torch.inference_mode()
def diffusers_loop(model, preprocess, items, steps):
    """At its best: both ends inverted in one batch, both intermediates denoised in another, channels last."""

    def walk(latents, scheduler):
        scheduler.set_timesteps(steps)
        for timestep in scheduler.timesteps:
            latents = scheduler.step(model.unet(latents, timestep).sample, timestep, latents).prev_sample
        return latents

    inverse, forward = (kind.from_config(model.scheduler.config) for kind in (DDIMInverseScheduler, DDIMScheduler))
    shares = torch.tensor([1 / 3, 2 / 3]).view(2, 1, 1, 1)
    for item in items:
        ends = model.vqvae.encode(preprocess.to_tensor([Image.open(item.source), Image.open(item.target)])).latents
        a, b = walk(ends, inverse)
        angle = torch.cosine_similarity(a.flatten(), b.flatten(), 0).acos()
        noises = (((1 - shares) * angle).sin() * a + (shares * angle).sin() * b) / angle.sin()
        between = model.vqvae.encode(model.vqvae.decode(walk(noises, forward)).sample).latents
        model.vqvae.quantize(torch.cat([ends, between]))


def seconds(work, *arguments):
    started = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - started


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with low/ and high/, such as LoL's")
    parser.add_argument("--pairs", type=int, default=24, help="the smaller run; the larger has ten times as many")
    parser.add_argument("--steps", type=int, default=50)
    args = parser.parse_args()
    dataset, parts = Dataset.find("low_light", args.data), Parts.find()
    maker, peer = ChainMaker(parts, "cpu"), LDMPipeline.from_pretrained(parts.diffusion)
    for network in (peer.unet, peer.vqvae):
        network.to(memory_format=torch.channels_last)

    def ours(items):
        with tempfile.TemporaryDirectory() as out:
            some = dataclasses.replace(dataset, items=items)
            prepare(maker, "low_light", some, Path(out), ChainSettings(num_inference_steps=args.steps))

    def theirs(items):
        diffusers_loop(peer, maker.tokenizer.preprocess, items, args.steps)

    for name, work, count in (
        ("diffusers", theirs, args.pairs),
        ("prepare", ours, args.pairs),
        ("prepare", ours, 10 * args.pairs),
    ):
        items = dataset.items[:count]
        work(items[:1])
        each, resident = seconds(work, items) / len(items), psutil.Process().memory_info().rss / 1e6
        print(f"{name:10}{len(items):5} pairs {1000 * each:7.1f} ms each, {resident:.0f} MB resident")


if __name__ == "__main__":
    main()
