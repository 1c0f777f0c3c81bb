"""The released model's inference written out plainly, over its checkpoint's tensors.

It shares no arithmetic with the rest of the package: tests hold the fast path to it, and benchmarks time against it.
"""

import math
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor
from torch.nn import functional
from torchvision.ops import batched_nms, nms, roi_align

PREDICTOR = "roi_heads.box_predictor"
HEAD = f"{PREDICTOR}.cls_score"
DENOISER = f"{HEAD}.ddpm_module"


class PlainCliff:
    def __init__(self, weights: Mapping[str, Tensor], proposals: int = 1000) -> None:
        """Computes in the type and on the device of `weights`."""
        self.weights, self.most_proposals = weights, proposals
        self.like = weights[f"{HEAD}.zs_weight"]
        curve = torch.cos((torch.arange(11, dtype=torch.float64) / 10 + 0.008) / 1.008 * math.pi / 2) ** 2
        beta = (1 - curve[1:] / curve[:-1]).clamp(max=0.999)
        abar = (1 - beta).cumprod(0)
        before = functional.pad(abar[:-1], (1, 0), value=1)
        columns = [
            (1 / abar).sqrt(),
            (1 / abar - 1).sqrt(),
            beta * before.sqrt() / (1 - abar),
            (1 - before) * (1 - beta).sqrt() / (1 - abar),
            (beta * (1 - before) / (1 - abar)).sqrt(),
        ]
        self.schedule = torch.stack(columns, 1).tolist()

    def __call__(self, pixels: Tensor, noise: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """RGB bytes [height, width, 3] and 11 draws [proposals, 512], to the 100 best boxes, scores and labels."""
        boxes, logits = self.candidates(pixels, noise)
        scores = logits.sigmoid()
        rows, labels = (scores > 0).nonzero(as_tuple=True)
        boxes, scores = boxes[rows], scores[rows, labels]
        kept = batched_nms(boxes, scores, labels, 0.5)[:100]
        return boxes[kept], scores[kept], labels[kept]

    def candidates(self, pixels: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        features = self.features(pixels)
        proposals = self.proposals(features, *pixels.shape[:2])
        regions = self.regions(features, proposals)
        deltas = self.linear(f"{PREDICTOR}.bbox_pred.2", self.linear(f"{PREDICTOR}.bbox_pred.0", regions).relu())
        boxes = self.move(proposals, deltas / deltas.new_tensor([10, 10, 5, 5]), *pixels.shape[:2])
        return boxes, self.head(regions, noise[:, : len(regions)])

    def linear(self, name: str, x: Tensor) -> Tensor:
        return functional.linear(x, self.weights[f"{name}.weight"], self.weights[f"{name}.bias"])

    def norm(self, name: str, x: Tensor) -> Tensor:
        return functional.layer_norm(x, x.shape[1:], self.weights[f"{name}.weight"], self.weights[f"{name}.bias"])

    def conv(self, name: str, x: Tensor, stride: int = 1) -> Tensor:
        weight = self.weights[f"{name}.weight"]
        x = functional.conv2d(x, weight, self.weights.get(f"{name}.bias"), stride, weight.shape[2] // 2)
        if f"{name}.norm.weight" not in self.weights:
            return x
        mean, variance, scale, shift = (
            self.weights[f"{name}.norm.{part}"] for part in ("running_mean", "running_var", "weight", "bias")
        )
        return functional.batch_norm(x, mean, variance, scale, shift)

    def stage(self, name: str, x: Tensor, blocks: int, stride: int) -> Tensor:
        for block in range(blocks):
            y = self.conv(f"{name}.{block}.conv1", x, 1 if block else stride).relu_()
            y = self.conv(f"{name}.{block}.conv3", self.conv(f"{name}.{block}.conv2", y).relu_())
            x = y.add_(x if block else self.conv(f"{name}.0.shortcut", x, stride)).relu_()
        return x

    def features(self, pixels: Tensor) -> Tensor:
        x = pixels.to(self.like).flip(2) - self.like.new_tensor([103.530, 116.280, 123.675])
        x = self.conv("backbone.stem.conv1", x.permute(2, 0, 1)[None].contiguous(), 2).relu_()
        x = self.stage("backbone.res2", functional.max_pool2d(x, 3, 2, 1), 3, 1)
        return self.stage("backbone.res4", self.stage("backbone.res3", x, 4, 2), 6, 2)

    def move(self, boxes: Tensor, deltas: Tensor, height: int, width: int) -> Tensor:
        """Apply deltas, and clip to the picture."""
        x0, y0, x1, y1 = boxes.unbind(1)
        x, y = (x0 + x1) / 2 + deltas[:, 0] * (x1 - x0), (y0 + y1) / 2 + deltas[:, 1] * (y1 - y0)
        growth = deltas[:, 2:].clamp(max=math.log(1000 / 16)).exp()
        w, h = growth[:, 0] * (x1 - x0), growth[:, 1] * (y1 - y0)
        sides = ((x - w / 2, width), (y - h / 2, height), (x + w / 2, width), (y + h / 2, height))
        return torch.stack([side.clamp(0, limit) for side, limit in sides], 1)

    def anchors(self, rows: int, columns: int) -> Tensor:
        cell = []
        for size in (32, 64, 128, 256, 512):
            for ratio in (0.5, 1, 2):
                w = math.sqrt(size**2 / ratio)
                cell.append([-w / 2, -ratio * w / 2, w / 2, ratio * w / 2])
        centres = 16 * torch.cartesian_prod(*(torch.arange(n, device=self.like.device) for n in (rows, columns)))
        return (centres.flip(1).repeat(1, 2)[:, None] + self.like.new_tensor(cell)).view(-1, 4)

    def proposals(self, features: Tensor, height: int, width: int) -> Tensor:
        hidden = self.conv("proposal_generator.rpn_head.conv", features).relu_()
        scores = self.conv("proposal_generator.rpn_head.objectness_logits", hidden).permute(0, 2, 3, 1).flatten()
        deltas = self.conv("proposal_generator.rpn_head.anchor_deltas", hidden).permute(0, 2, 3, 1).reshape(-1, 4)
        best = scores.argsort(descending=True)[:6000]
        boxes = self.move(self.anchors(*features.shape[2:]), deltas, height, width)[best]
        filled = (boxes[:, 2:] > boxes[:, :2]).all(1)
        return boxes[filled][nms(boxes[filled], scores[best][filled], 0.7)[: self.most_proposals]]

    def regions(self, features: Tensor, proposals: Tensor) -> Tensor:
        pooled = roi_align(features, [proposals], 14, 1 / 16, 0, aligned=True)
        return self.stage("roi_heads.res5", pooled, 3, 2).mean((2, 3))

    def denoiser(self, x: Tensor, t: Tensor, condition: Tensor) -> Tensor:
        silu, name = functional.silu, f"{DENOISER}.time_embedding.timembedding"
        time = self.linear(f"{name}.3", silu(self.linear(f"{name}.1", self.weights[f"{name}.0.weight"][t])))
        name = f"{DENOISER}.cond_embedding"
        condition = self.linear(f"{name}.2", self.norm(f"{name}.0", condition).relu())
        h = x
        for name in (f"{DENOISER}.layers.0", f"{DENOISER}.layers.1"):
            u = self.linear(f"{name}.blcok_in.2", silu(self.norm(f"{name}.blcok_in.0", h)))
            u = u + self.linear(f"{name}.temb_proj.1", silu(time)) + self.linear(f"{name}.cond_proj.1", silu(condition))
            u = self.linear(f"{name}.blcok_out.3", silu(self.norm(f"{name}.blcok_out.0", u)))
            h = u + self.linear(f"{name}.short_cut", h)
        return self.linear(f"{DENOISER}.short_cut", h + x)

    def sample(self, x: Tensor, condition: Tensor, last: int, draws: Iterator[Tensor]) -> Tensor:
        for t in range(9, last - 1, -1):
            a, b, p, q, s = self.schedule[t]
            prediction = self.denoiser(x, torch.full(x.shape[:1], t, device=x.device), condition)
            x = p * (a * x - b * prediction).clamp(-1, 1) + q * x
            if t > last:
                x = x + s * next(draws)
        return x

    def head(self, regions: Tensor, noise: Tensor) -> Tensor:
        """Logits, without the background's."""
        objects, draws = self.linear(f"{HEAD}.linear", regions), iter(noise)
        start = self.linear(f"{HEAD}.vae_hidden_layer.h2mu", objects)
        image = self.sample(start, objects, 7, draws)
        text = self.sample(start, self.linear(f"{HEAD}.proj", image).sigmoid() * objects, 0, draws)
        return (50 * functional.normalize(text, dim=1) @ self.weights[f"{HEAD}.zs_weight"])[:, :-1]
