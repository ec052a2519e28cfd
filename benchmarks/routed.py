"""Routed DINOv2 beyond `graphattn bench`: one large image, and the pictures.

python -m benchmarks.routed once PHOTO --size 2072
python -m benchmarks.routed features PHOTO --output docs/routed-features.jpg
python -m benchmarks.routed curve BENCH.json --output docs/routed-curve.png
"""

import argparse
import json
import time
from pathlib import Path

import torch
from matplotlib.figure import Figure

import graphattn as ga
from graphattn.bench.pretrained import ViT, closeness


def models(args):
    vit = ViT(args.model, torch.device("cpu"))
    return vit, {"original": vit.net, "routed": ga.convert(vit.net)}


@torch.no_grad()
def once(args):
    """One pass of each, for sizes at which `graphattn bench` would take long."""
    vit, nets = models(args)
    vit.features(nets["routed"], vit.read(args.file, (40 * vit.patch[0],) * 2))  # it compiles
    image, found, seconds = vit.read(args.file, (args.size, args.size)), {}, {}
    for name, net in reversed(nets.items()):
        start = time.perf_counter()
        found[name] = vit.features(net, image)
        seconds[name] = time.perf_counter() - start
    patches, class_token = closeness(found["routed"], found["original"])
    print(seconds, f"{seconds['original'] / seconds['routed']:.2f}×")
    print(f"cosines: {patches:.3f} for the patches, {class_token:.3f} for the class token")


@torch.no_grad()
def features(args):
    """Both models' patches, coloured by the first three principal components of the original's."""
    vit, nets = models(args)
    image = vit.read(args.file, (args.size, args.size))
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
    """From the JSON of one run of `graphattn bench`."""
    lines = {"routed": [(1, 1, "")], "a smaller image": [(1, 1, "")]}
    _, *others = json.loads(Path(args.file).read_text(encoding="utf-8"))["results"]
    for row in others:
        kind = "routed" if row["name"].startswith("Routed") else "a smaller image"
        lines[kind].append((row["speed"], row["patches"], row["name"].removeprefix("original at ")))
    figure = Figure(figsize=(6.4, 3.6), dpi=110, layout="constrained")
    plot = figure.subplots()
    for kind, points in lines.items():
        speeds, cosines, names = zip(*sorted(points), strict=True)
        plot.plot(speeds, cosines, "o-", label=kind)
        for name, *place in zip(names, speeds, cosines, strict=True):
            plot.annotate(name, place, (6, 3), textcoords="offset points", fontsize=8)
    plot.set(xlabel="speed, against the original", ylabel="cosine with the original's patches")
    plot.margins(0.1)
    plot.legend(loc="lower left")
    figure.savefig(args.output)


def main():
    tasks = {task.__name__: task for task in (once, features, curve)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=tasks)
    parser.add_argument("file")
    parser.add_argument("--model", default="hf/facebook/dinov2-small")
    parser.add_argument("--size", type=int, default=1036)
    parser.add_argument("--output", default="routed.png")
    args = parser.parse_args()
    tasks[args.task](args)


if __name__ == "__main__":
    main()
