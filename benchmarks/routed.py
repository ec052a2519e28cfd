"""Routed DINOv2 beyond `graphattn bench`: a real task, fine-tuning, memory and the pictures.

python -m benchmarks.routed matching PHOTO...
python -m benchmarks.routed training PHOTO
python -m benchmarks.routed memory PHOTO
python -m benchmarks.routed features PHOTO --output docs/routed-features.jpg
python -m benchmarks.routed curve BENCH.json... --output docs/routed-curve.png
"""

import argparse
import json
import multiprocessing
import random
import resource
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
import torch.nn.functional as F
from matplotlib.figure import Figure

import graphattn as ga
from graphattn.bench.pretrained import ViT
from graphattn.support.timing import interleaved

SHIFTS = range(56, 168)
"""In pixels. They are drawn, as a fixed shift favours a size whose patches it happens to fit."""


def models(args):
    vit = ViT(args.model, torch.device("cpu"))
    return vit, {"original": vit.net, "routed": ga.convert(vit.net)}


@torch.no_grad()
def matching(args):
    """The share of patches whose nearest neighbour in a shifted copy is within a patch of true."""
    vit, nets = models(args)
    step, side = vit.patch[0], args.size
    rivals = [(name, net, side) for name, net in nets.items()]
    rivals.append((f"original at {args.smaller}", vit.net, args.smaller))
    places = torch.cartesian_prod(*[torch.arange(side // step)] * 2).float()
    results = {name: [] for name, _, _ in rivals}
    draws = random.Random(0)
    for path in args.files * args.shifts:
        down, right = draws.choices(SHIFTS, k=2)
        truth = places - torch.tensor([down, right]) / step
        seen = (truth >= 0).all(1)
        whole = vit.read(path, (side + down, side + right))
        views = whole[..., :side, :side], whole[..., down:, right:]
        for name, net, size in rivals:
            start = time.perf_counter()
            first, second = (unit_features(vit, net, view, size) for view in views)
            seconds = (time.perf_counter() - start) / len(views)
            found = places[(first[seen] @ second.T).argmax(1)]
            error = (found - truth[seen]).abs().amax(1)
            shares = [(error <= most).float().mean() for most in (0.5, 1.5)]
            results[name].append([seconds, *shares])
    for name, own in results.items():
        seconds, exact, near = torch.tensor(own).T
        print(
            f"{name}, {seconds.median():.1f} s an image: {exact.mean():.1%} find the true patch, "
            f"{near.mean():.1%} it or one beside it"
        )


def unit_features(vit, net, image, size):
    """`(patches of image, dim)`, computed at `size` pixels."""
    small = F.interpolate(image, size, mode="bicubic", antialias=True)
    planes = vit.features(net, small).patches.permute(2, 0, 1)[None]
    planes = F.interpolate(planes, vit.grid(image.shape[2:]), mode="bilinear")
    return F.normalize(planes[0].flatten(1).T, dim=1)


def training(args):
    vit, nets = models(args)
    image = vit.read(args.files[0], (args.size, args.size))

    def stepper(net):
        optimizer = torch.optim.AdamW(net.train().parameters(), 1e-6)

        def step():
            vit.features(net, image).patches.square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()

        return step

    times = interleaved({name: stepper(net) for name, net in nets.items()}, "cpu", rounds=2)
    for name, (median, spread) in times.items():
        print(f"{name}: {median:.1f} ± {spread:.1f} s, {times['original'].median / median:.2f}×")


def memory(args):
    """The peak resident size of a process that runs one image, libraries and weights included."""
    for name in ("original", "routed"):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            print(f"{name}: {process.submit(peak_megabytes, args, name).result():,.0f} MB")


@torch.no_grad()
def peak_megabytes(args, name):
    vit, nets = models(args)
    vit.features(nets[name], vit.read(args.files[0], (args.size, args.size)))
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3


@torch.no_grad()
def features(args):
    """Both models' patches, coloured by the first three principal components of the original's."""
    vit, nets = models(args)
    image = vit.read(args.files[0], (args.size, args.size))
    found = {name: vit.features(net, image).patches for name, net in nets.items()}
    original = found["original"].flatten(0, 1)
    axes = torch.linalg.svd(original - original.mean(0), full_matrices=False).Vh[:3].T
    low, high = (original @ axes).quantile(torch.tensor([0.01, 0.99]), dim=0)
    panels = {
        "photograph": image[0].permute(1, 2, 0) * torch.tensor(vit.std) + torch.tensor(vit.mean)
    }
    panels |= {name: (patches @ axes - low) / (high - low) for name, patches in found.items()}
    figure = Figure(figsize=(9, 3.2), dpi=100, layout="constrained")
    for plot, (name, pixels) in zip(figure.subplots(1, 3), panels.items(), strict=True):
        plot.imshow(pixels.clamp(0, 1))
        plot.set(title=name, xticks=[], yticks=[])
    figure.savefig(args.output)


def curve(args):
    """From the JSON of `graphattn bench`. The speeds of each file are against its own original."""
    lines = {"routed": [(1, 1, "")], "a smaller image": [(1, 1, "")]}
    for path in args.files:
        _, *others = json.loads(Path(path).read_text(encoding="utf-8"))["results"]
        for row in others:
            kind = "routed" if row["name"].startswith("Routed") else "a smaller image"
            lines[kind].append(
                (row["speed"], row["patches"], row["name"].removeprefix("original at "))
            )
    figure = Figure(figsize=(6.4, 3.6), dpi=110, layout="constrained")
    plot = figure.subplots()
    for kind, points in lines.items():
        speeds, cosines, names = zip(*sorted(points), strict=True)
        plot.plot(speeds, cosines, "o-", label=kind)
        for turn, (name, *place) in enumerate(zip(names, speeds, cosines, strict=True)):
            offset = (0, 7 if turn % 2 == 0 else -14)
            plot.annotate(name, place, offset, textcoords="offset points", ha="center", fontsize=8)
    plot.set(xlabel="speed, against the original", ylabel="cosine with the original's patches")
    plot.margins(0.1)
    plot.legend(loc="lower left")
    figure.savefig(args.output)


def main():
    tasks = {task.__name__: task for task in (matching, training, memory, features, curve)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=tasks)
    parser.add_argument("files", nargs="+")
    parser.add_argument("--model", default="hf/facebook/dinov2-small")
    parser.add_argument("--size", type=int, default=1036)
    parser.add_argument("--smaller", type=int, default=770, help="the rival's size")
    parser.add_argument("--shifts", type=int, default=3, help="of each photograph")
    parser.add_argument("--output", default="routed.png")
    args = parser.parse_args()
    tasks[args.task](args)


if __name__ == "__main__":
    main()
