"""The steps of `gpu_check.py`, and what each must show to pass."""

import contextlib
import io
import json
import math
import shlex
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from gpu_report import Machine, Result

PARTS = ("suite", "train", "bench")
LEAST_TOP1 = 50
"""Percent, on ten classes: far above chance, and far below what two epochs reach."""
LEAST_COSINE = 0.9
ONE_LAYER = {
    "gha_nano": ("depth=1", "heads=1"),
    "pat_nano": ("depths=[1]", "heads=[1]", "pattern_stages=1"),
}
TRAINER_NEEDS = ("pydantic", "tomli_w", "torchvision", "safetensors", "matplotlib")


Work = Callable[[Machine, Path], Result]
"""It gets an empty folder of its own."""


class Step(NamedTuple):
    name: str
    run: Work
    ahead: Work | None = None
    """For a timing: what compiles its kernels beforehand."""


class Goal(NamedTuple):
    peer: str
    speed: float
    what: str

    def outcome(self, speeds: dict[str, float], why_not: str = "") -> str:
        aim = f"{self.speed:g}× {self.peer} {self.what}"
        if not speeds:
            return f"goal not measured: {aim}: {why_not}"
        found = ", ".join(f"{speed:.2f}× {name}" for name, speed in speeds.items())
        return f"goal {'met' if min(speeds.values()) >= self.speed else 'MISSED'}: {aim}: {found}"


def steps(parts: Sequence[str], machine: Machine) -> list[Step]:
    """The most telling first."""
    found = [Step("first use", first_use)]
    if "suite" in parts:
        found.append(Step("back-end suite", suite))
    if "train" in parts:
        for model, dtype in (("gha_nano", machine.dtype), ("pat_nano", "float16")):
            found.append(Step(f"train {model} in {dtype}", partial(train, model, dtype)))
    return found + _timings(machine) if "bench" in parts else found


def _timings(machine: Machine) -> list[Step]:
    def timing(target: str, goal: Goal | None = None) -> Step:
        target += " --grid 3 --heads 1 --head-dim 16" * machine.rehearsal
        # FlexAttention compiles for one batch size, so the goals' kernels are made at the true one.
        early = f"{target} --seconds 0" + ("" if goal or "--batch" in target else " --batch 2")
        return Step(f"bench {target}", partial(bench, target, goal), partial(bench, early, None))

    flex, side = partial(Goal, "FlexAttention", 2), 3 if machine.rehearsal else 7
    models = () if machine.rehearsal else ("pat_s", "gha_s_7_3")  # too slow for the interpreter
    return [
        timing("octagon", flex("on the octagon with its bias")),
        timing("octagon --no-bias", flex("on the octagon")),
        timing(f"neighbourhood({side}) --no-bias", Goal("NATTEN", 1, f"on {side}×{side} boxes")),
        Step("bench routed DINOv2", dinov2, dinov2),
        timing("routed --grid 148 --batch 1"),
        timing("topk"),
        *map(timing, models),
    ]


def first_use(machine: Machine, folder: Path) -> Result:
    """What `graphattn doctor` tries, without its wait for the CPU's kernels."""
    import graphattn as ga
    from graphattn.cli.doctor import trial
    from graphattn.core.backends import triton

    said = []
    if machine.backend == "triton" and not machine.rehearsal:
        said.append(triton.status())
    with ga.record_paths() as taken:
        said.append(trial(machine.backend, machine.device))
    works = all(each.startswith("works") for each in said)
    paths = _names(choice for choice in taken if choice.backend != "reference")
    return Result("ok" if works else "FAILED", "; ".join(said), paths)


def suite(machine: Machine, folder: Path) -> Result:
    if lack := _lacking(["pytest", *["xdist"] * (machine.jobs > 1)]):
        return lack
    import gpu_suite

    return gpu_suite.run(machine)


def train(model: str, precision: str, machine: Machine, folder: Path) -> Result:
    if lack := _lacking(TRAINER_NEEDS):
        return lack
    flags = ["--model", model, "--epochs", "2", "--set", f"precision={precision}"]
    if machine.rehearsal:
        import numpy as np

        images, labels = np.random.default_rng(0).integers(256, size=(2, 4, 4)), np.arange(2)
        others = 255 - images
        np.savez(folder / "tiny.npz", x_train=images, y_train=labels, x_val=others, y_val=labels)
        flags += ["--data", str(folder / "tiny.npz"), "--epochs", "1"]
        flags += [word for each in ONE_LAYER[model] for word in ("--set", f"model.{each}")]
    code, _, paths = _command("train", *flags, *machine.flags(), "--output", str(folder / "run"))
    if code:
        return Result("FAILED", f"it exited with {code}", paths)
    last = json.loads((folder / "run/metrics.jsonl").read_text().splitlines()[-1])
    least = 0 if machine.rehearsal else LEAST_TOP1
    learnt = math.isfinite(last["train_loss"]) and last["val_top1"] >= least
    said = f"loss {last['train_loss']:.3f}, top-1 {last['val_top1']:.1f}% (at least {least}%)"
    return Result("ok" if learnt else "FAILED", said, paths, figures=last)


def bench(target: str, goal: Goal | None, machine: Machine, folder: Path) -> Result:
    usual = ["--batch", str(machine.batch), "--seconds", "0" if machine.rehearsal else "3"]
    code, out, _ = _command(
        "bench", *usual, *target.split(), *machine.flags(), "--dtype", machine.dtype, "--json"
    )
    if not out:
        unmeasured = [goal.outcome({}, "the step failed")] if goal else []
        return Result("FAILED", f"it exited with {code}", goals=unmeasured)
    return judge(json.loads(out), goal)


def judge(figures: dict[str, Any], goal: Goal | None) -> Result:
    """A timing counts if no peer disagrees, and one at least agrees in output and gradients."""
    rows = figures["results"]
    ours, *peers = rows
    agreeing = [row["name"] for row in peers if row["same_result"] and row["backward"]]
    verdict, reason = "FAILED", "no peer could check its results"
    if differing := [row["name"] for row in rows if row["differs"]]:
        reason = f"its results differ from those of {', '.join(differing)}"
    elif not ours["backward"]:
        reason = "; ".join(ours["notes"])
    elif agreeing:
        verdict, reason = "ok", figures["title"]
    result = Result(verdict, reason, ours["paths"], [_timed(row) for row in rows], figures=figures)
    if goal:
        peer = next((row for row in peers if row["name"].startswith(goal.peer)), None)
        if verdict != "ok":
            result.goals.append(goal.outcome({}, "the step failed"))
        elif not (peer and peer["backward"]):
            why = "; ".join(peer["notes"]) if peer else "that peer needs a GPU"
            result.goals.append(goal.outcome({}, why))
        else:
            names = {"forward": "forward", "backward": "with backward"}
            speeds = {names[key]: peer[key]["median_ms"] / ours[key]["median_ms"] for key in names}
            result.goals.append(goal.outcome(speeds))
    return result


def _timed(row: dict[str, Any]) -> str:
    columns = (("forward", "forward"), ("backward", "with backward"))
    times = [f"{row[key]['median_ms']:.3f} ms {name}" for key, name in columns if row[key]]
    return f"{row['name']}: {', '.join([*times, *row['notes']])}"


def dinov2(machine: Machine, folder: Path) -> Result:
    """The small DINOv2 at 2,072 pixels. Its weights are random, so that nothing is downloaded."""
    goal = Goal("SDPA", 1.5, "for routed DINOv2 at 2,072 pixels")
    if lack := _lacking(["transformers", "torchvision"]):
        lack.goals.append(goal.outcome({}, lack.reason))
        return lack
    import torch
    import transformers
    from PIL import Image

    side, heads, layers, rounds = (6, 1, 1, 1) if machine.rehearsal else (148, 6, 12, 9)
    config = transformers.Dinov2Config(
        hidden_size=64 * heads, num_attention_heads=heads, num_hidden_layers=layers, image_size=518
    )
    torch.manual_seed(0)
    transformers.Dinov2Model(config).save_pretrained(folder)
    transformers.BitImageProcessor().save_pretrained(folder)
    noise = torch.randint(256, (side, side, 3), dtype=torch.uint8)
    Image.fromarray(noise.numpy()).save(image := folder / "noise.png")
    exact = side if machine.rehearsal else 7 * side  # random weights would fail any check
    flags = ["--size", str(14 * side), "--exact", str(exact), *["--image", str(image)] * rounds]
    code, out, paths = _command(
        "bench", f"hf/{folder}", *flags, *machine.flags(), "--dtype", machine.dtype, "--json"
    )
    result = Result("FAILED", f"it exited with {code}", paths)
    if not code:
        result.figures = json.loads(out)
        rows = result.figures["results"]
        cosine = rows[1]["patches"]
        result.verdict = "ok" if cosine >= LEAST_COSINE else "FAILED"
        result.reason = f"cosine {cosine:.3f} with the original (at least {LEAST_COSINE})"
        result.notes = [f"{row['name']}: {1e3 * row['seconds']['median']:.1f} ms" for row in rows]
    speeds = {"forward, end to end": rows[1]["speed"]} if result.verdict == "ok" else {}
    result.goals.append(goal.outcome(speeds, "the step failed"))
    return result


def _command(*words: str) -> tuple[Any, str, list[str]]:
    """The exit code of a `graphattn` command, its results, and the paths that it took."""
    import graphattn as ga
    from graphattn.cli import main

    print(f"$ graphattn {shlex.join(words)}")
    code: Any = 0
    with ga.record_paths() as taken, contextlib.redirect_stdout(io.StringIO()) as out:
        try:
            main(words)
        except SystemExit as stop:
            code = stop.code
    return code, out.getvalue(), _names(taken)


def _names(choices: Iterable[object]) -> list[str]:
    return sorted(set(map(str, choices)))


def _lacking(modules: Iterable[str]) -> Result | None:
    absent = [name for name in modules if not find_spec(name)]
    return Result("NOT RUN", f"it needs {', '.join(absent)}") if absent else None
