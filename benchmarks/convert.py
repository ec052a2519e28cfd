"""Speed against closeness to the original features, for a pretrained ViT on several patterns.

Usage: python benchmarks/convert.py PHOTOGRAPH
"""

import argparse
import functools

import torch
import torch.nn.functional as F
from transformers import AutoModel

import graphattn as ga
from graphattn.bench.measure import interleaved
from graphattn.images.preprocessing import Preprocessing
from graphattn.patterns import Kernel, Pattern, Shape

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)

BLOCK = Shape.box(8, 8)
NEAR_AND_FAR = Pattern(Kernel(BLOCK, BLOCK.dilate(2) | Shape.box(19, 19).spread(4)), offset=(0, 0))

CONVERSIONS = {
    "`octagon`": {"graph": "octagon"},
    "`window(16)`, `shifted_window(16)`": {"graph": ["window(16)", "shifted_window(16)"]},
    "`halo(8, 4)`": {"graph": "halo(8, 4)"},
    "near and far": {"graph": NEAR_AND_FAR},
    "near and far, all but the last 3 layers": {"graph": NEAR_AND_FAR, "layers": slice(-3)},
}


def measure(models, image, rounds):
    """A line of the table for each model. The first is the original."""
    tokens = {}

    def run(name):
        tokens[name] = models[name](image).last_hidden_state[0]

    times = interleaved({name: functools.partial(run, name) for name in models}, "cpu", rounds)
    original = next(iter(models))
    for name, (median, spread) in times.items():
        cosine = F.cosine_similarity(tokens[name], tokens[original], dim=-1)
        yield (
            f"| {image.shape[-1]:,} | {name} | {median:.2f} ± {spread:.2f} | "
            f"{times[original].median / median:.2f}× | {cosine[0]:.2f} | {cosine[1:].mean():.2f} |"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photograph")
    parser.add_argument("--model", default="facebook/dinov2-small", help="a DINOv2 of any size")
    parser.add_argument("--sizes", type=int, nargs="+", default=[518, 1036])
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()

    images = [Preprocessing((size, size), MEAN, STD).read(args.photograph) for size in args.sizes]
    original = AutoModel.from_pretrained(args.model, attn_implementation="sdpa").eval()
    models = {"original": original}
    models |= {name: ga.convert(original, **options) for name, options in CONVERSIONS.items()}
    print(f"{args.model}, one image in float32, {torch.get_num_threads()} threads\n")
    print("| Pixels | Attention | Seconds | Speed | Class token | Patches |")
    print("| ---: | --- | ---: | ---: | ---: | ---: |")
    with torch.inference_mode():
        for image in images:
            print(*measure(models, image, args.rounds), sep="\n", flush=True)


if __name__ == "__main__":
    main()
