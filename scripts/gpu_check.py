"""Check graphattn on this machine's GPU: the back-end suite, short trainings, and timings.

Every step runs even if an earlier one fails, and a summary ends the output.
"""

import argparse
import json
import math
import os
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

ROOT = Path(__file__).resolve().parent.parent
PARTS = ("suite", "train", "bench")
LEAST_TOP1 = 50
"""Percent, on ten classes: far above chance, and far below what two epochs reach."""


def python(*arguments: str) -> bool:
    print(f"\n$ python {shlex.join(arguments)}", flush=True)
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, *arguments]
    return subprocess.run(command, cwd=ROOT, env=environment, check=False).returncode == 0


def learns(model: str, precision: str, device: str) -> bool:
    with tempfile.TemporaryDirectory() as folder:
        run = Path(folder, "run")
        flags = ("--model", model, "--epochs", "2", "--set", f"precision={precision}")
        if not python("-m", "graphattn", "train", *flags, "--device", device, "--output", str(run)):
            return False
        last = json.loads((run / "metrics.jsonl").read_text().splitlines()[-1])
    return math.isfinite(last["train_loss"]) and last["val_top1"] >= LEAST_TOP1


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=PARTS, help="run one part")
    parser.add_argument("--device", default="cuda", help="cuda, cuda:N, or cpu for a rehearsal")
    parser.add_argument("--batch", default="128", help="the batch size of the timings")
    options = parser.parse_args()
    device, parts = options.device, [options.only] if options.only else PARTS
    if device != "cpu" and not torch.cuda.is_available():
        parser.exit(2, f"torch {torch.__version__} in {sys.executable} finds no CUDA GPU\n")

    passed = {"doctor": python("-m", "graphattn", "doctor")}
    if "suite" in parts:
        passed["back-end suite"] = python("-m", "pytest", "tests/backends", f"--device={device}")
    if "train" in parts:
        for model, precision in (("gha_nano", "bfloat16"), ("pat_nano", "float16")):
            precision = "bfloat16" if device == "cpu" else precision
            passed[f"train {model} in {precision}"] = learns(model, precision, device)
    if "bench" in parts:
        flags = ("--device", device, "--dtype", "bfloat16", "--batch", options.batch)
        # NATTEN has only neighbourhoods, and no position bias.
        for target in ("octagon", "neighbourhood --no-bias", "topk", "pat_s"):
            passed[f"bench {target}"] = python("-m", "graphattn", "bench", *target.split(), *flags)

    print()
    for step, success in passed.items():
        print(f"{'ok' if success else 'FAILED':8}{step}")
    return 0 if all(passed.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
