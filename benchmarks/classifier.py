"""The diffusion classifier against a linear head, on the same frozen ResNet-18 features.

python benchmarks/classifier.py train.npz test.npz --vectors V.npy --names N.txt --classes airplane ... truck
"""

import argparse
import tempfile
from pathlib import Path

import torch
from torch.nn import functional

from cov_engine.cli.detect import add_vectors
from cov_engine.cliff.classifier_training import BACKBONE, fit_head, new_classifier
from cov_engine.cliff.clip import Clip
from cov_engine.cliff.labelled import Labelled
from cov_engine.cliff.recipe import HeadRecipe
from cov_engine.cliff.settings import CLIP
from cov_engine.cliff.vocabulary import Vocabulary, read_vectors
from cov_engine.devices import pick_device


def logistic(features, labels, decay):
    """Logistic regression, by L-BFGS."""
    layer = torch.nn.Linear(features.shape[1], int(labels.max()) + 1, device=features.device)
    optimizer = torch.optim.LBFGS(layer.parameters(), max_iter=300, line_search_fn="strong_wolfe")

    def closure():
        optimizer.zero_grad()
        loss = functional.cross_entropy(layer(features), labels) + decay * layer.weight.square().sum()
        loss.backward()
        return loss

    optimizer.step(closure)
    return layer


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train", type=Path)
    parser.add_argument("test", type=Path)
    parser.add_argument("--classes", nargs="+", help="the names whose vectors stand for the data's classes")
    parser.add_argument("--short-side", type=int, default=HeadRecipe.short_side)
    add_vectors(parser)
    args = parser.parse_args()
    train, recipe, device = Labelled.read(args.train), HeadRecipe(short_side=args.short_side), pick_device(None)
    vocabulary = Vocabulary(read_vectors(args.vectors, args.names), Clip(args.clip or CLIP, device))
    classifier = new_classifier(train.classes, vocabulary(args.classes or train.classes), BACKBONE, recipe).to(device)
    with torch.autocast(device.type, torch.bfloat16):
        seen = classifier.features(train, {})
        features, labels = classifier.features(Labelled.read(args.test).in_order_of(train.classes), {})

    def show(name, found):
        print(f"{name:36}{100 * float((found == labels).float().mean()):6.2f} %", flush=True)

    for decay in (1e-4, 3e-4, 1e-3, 3e-3):
        show(f"linear, decay {decay:g}", logistic(*seen, decay)(features).argmax(1))
    with tempfile.TemporaryDirectory() as folder:
        fit_head(classifier.head, *seen, recipe, Path(folder))
    show("diffusion, without noise", classifier.head.classify(features))
    for samples in (1, 8):
        show(f"diffusion, mean of {samples} with noise", classifier.head.classify(features, 0, samples))


if __name__ == "__main__":
    main()
