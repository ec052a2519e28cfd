"""Check graphattn on this machine's GPU: its kernels' results, short trainings, and timings.

Every step runs in a process of its own, on a back end that may not fall back. All that need not be
timed runs side by side and fills the compilers' caches; the timings follow, one at a time. The exit
code is 0 only if every step passed.
"""

import argparse
import json
import multiprocessing
import operator
import os
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from functools import partial
from importlib import metadata
from pathlib import Path

from gpu_report import Machine, Report, Result
from gpu_steps import PARTS, Step, steps

ROOT = Path(__file__).resolve().parent.parent
MINUTES, CORES = 8, 16
UNTIMED_SHARE = 0.6
"""Of the time limit. The rest is kept for the timings."""
BYTES_PER_JOB = 4 * 2**30
SECONDS_TO_STOP = 10


def run(step: Step, machine: Machine, deadline: float) -> tuple[Result, str]:
    """The step's result and its output, also if it crashes or hangs."""
    if time.monotonic() >= deadline:
        return Result("NOT RUN", "no time was left; raise --minutes"), ""
    # A fork saves the rehearsal most of its time, but CUDA does not survive one.
    context = multiprocessing.get_context("forkserver" if machine.rehearsal else "spawn")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (log := folder / "log").touch()
        process = context.Process(target=_child, args=(step, machine, folder))
        process.start()
        process.join(deadline - time.monotonic())
        if late := time.monotonic() >= deadline and process.is_alive():
            os.kill(process.pid, signal.SIGINT)
            process.join(SECONDS_TO_STOP)
            process.kill()
            process.join()
        result = Result("FAILED", f"its process ended with code {process.exitcode}")
        if (saved := folder / "result").exists():
            result = Result(**json.loads(saved.read_text()))
        if late and result.verdict != "ok":
            result.reason = f"out of time, so raise --minutes; {result.reason}"
        return result, log.read_text(errors="replace")


def _child(step: Step, machine: Machine, folder: Path) -> None:
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with (folder / "log").open("a") as log:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(log.fileno(), stream.fileno())
            stream.reconfigure(line_buffering=True)
    try:
        result = step.run(machine, folder)
    except (Exception, KeyboardInterrupt) as error:
        traceback.print_exc()
        result = Result("FAILED", f"{type(error).__name__}: {error}".splitlines()[0])
    (folder / "result").write_text(json.dumps(asdict(result)))


def check(chosen: list[Step], machine: Machine, minutes: float, report: Report) -> int:
    start = time.monotonic()
    timed = [step for step in chosen if step.ahead]
    end = start + 60 * minutes
    pause = start + 60 * minutes * UNTIMED_SHARE if timed else end

    def reported(step: Step, deadline: float) -> None:
        began = time.monotonic()
        result, log = run(step, machine, deadline)
        report.add(step.name, result, time.monotonic() - began, log)

    first = [partial(reported, step, pause) for step in chosen if not step.ahead]
    for step in timed[-1:] if machine.rehearsal else timed:  # what fails here fails again below
        first.append(partial(run, Step(step.name, step.ahead), machine, pause))
    lanes = 2 if machine.rehearsal else 1  # a rehearsal's timings may disturb each other
    _side_by_side(first, max(machine.jobs // 2, lanes))
    _side_by_side([partial(reported, step, end) for step in timed], lanes)
    return report.close()


def _side_by_side(works: list[Callable[[], object]], lanes: int) -> None:
    with ThreadPoolExecutor(lanes) as pool:
        list(pool.map(operator.call, works))


def _machine(options: argparse.Namespace) -> Machine:
    """Look at the GPU, and leave the environment as the steps' processes need it."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    if options.device == "cpu":
        os.environ["TRITON_INTERPRET"] = "1"
        multiprocessing.set_forkserver_preload(["torch._dynamo", "graphattn.bench.targets"])
        name = "a rehearsal in Triton's interpreter, whose times and goals mean nothing"
        return Machine(name, options.backend or "triton", options.jobs or 1, True)
    os.environ.pop("TRITON_INTERPRET", None)
    import torch

    kind, _, number = options.device.partition(":")
    index = int(number or 0) if (number or "0").isdecimal() else -1
    if kind != "cuda" or not 0 <= index < torch.cuda.device_count():
        raise SystemExit(
            f"torch {torch.__version__} in {sys.executable} finds no GPU {options.device!r}; "
            "--device cpu rehearses without one"
        )
    gpu = torch.cuda.get_device_properties(index)
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    os.environ["CUDA_VISIBLE_DEVICES"] = visible.split(",")[index] if visible else str(index)
    ampere = gpu.major >= 8
    return Machine(
        gpu.name if ampere else f"{gpu.name}, too old for the Triton kernels and for bfloat16",
        options.backend or ("triton" if ampere else "torch"),
        options.jobs or max(min(cores or 1, gpu.total_memory // BYTES_PER_JOB), 1),
        dtype="bfloat16" if ampere else "float16",
        batch=options.batch,
    )


def _versions() -> str:
    found = []
    for package in ("torch", "triton", "dgl", "natten", "timm", "transformers"):
        try:
            found.append(f"{package} {metadata.version(package)}")
        except metadata.PackageNotFoundError:
            found.append(f"no {package}")
    return ", ".join(found)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--only", choices=PARTS, action="append", help="run this part; repeatable")
    add("--device", default="cuda", help="cuda, cuda:N, or cpu for a rehearsal at tiny sizes")
    add("--backend", choices=("triton", "torch", "dgl"), help="triton, or torch before Ampere")
    add("--batch", type=int, default=128, help="the batch size of the timings")
    add("--jobs", type=int, help="processes for the suite: one a core, if the GPU's memory allows")
    add("--minutes", type=float, help=f"the time limit: {MINUTES} for {CORES} jobs, more for fewer")
    add("--output", type=Path, default=ROOT / "runs/gpu-check", help="the folder for the reports")
    options = parser.parse_args()
    for name in ("batch", "jobs", "minutes"):
        if (value := getattr(options, name)) is not None and not value > 0:
            parser.error(f"--{name} must be above 0, got {value}")
    machine = _machine(options)
    minutes = options.minutes or MINUTES * max(CORES / machine.jobs, 1)

    sys.path.insert(0, str(ROOT))  # nothing need be installed
    inherited = filter(None, [os.environ.get("PYTHONPATH")])
    os.environ["PYTHONPATH"] = os.pathsep.join([str(ROOT), str(ROOT / "scripts"), *inherited])
    for threads in ("OMP_NUM_THREADS", "TORCHINDUCTOR_COMPILE_THREADS"):
        os.environ.setdefault(threads, "1")

    report = Report(options.output)
    report.say(
        f"{time.strftime('%Y-%m-%d %H:%M')}, {machine.name}; {_versions()}",
        f"back end {machine.backend}, jobs {machine.jobs}, at most {minutes:.3g} minutes\n",
    )
    return check(steps(options.only or PARTS, machine), machine, minutes, report)


if __name__ == "__main__":
    sys.exit(main())
