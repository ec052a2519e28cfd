"""Training the runs of a comparison, one after another or several at once."""

import multiprocessing
import signal
import threading
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any

import torch

from graphattn.errors import InputError
from graphattn.vision import training
from graphattn.vision.compare.folder import Trial
from graphattn.vision.training import Config, Reporter, Stopped
from graphattn.vision.training.machine.stopping import StopRequest
from graphattn.vision.training.settings.config import MACHINE_SETTINGS
from graphattn.vision.training.storage.folder import RunFolder


def train_all(trials: Sequence[Trial], jobs: int, reporter: Reporter) -> None:
    """Finish every trial that is not done."""
    waiting = [trial for trial in trials if not trial.done]
    if 0 < len(waiting) < len(trials):
        reporter.note(f"{len(trials) - len(waiting)} of {len(trials)} runs are already done.")

    def finished(trial: Trial) -> None:
        result = "diverged" if (top1 := trial.top1()) is None else f"{top1:.2f}%"
        reporter.note(f"[{sum(each.done for each in trials)}/{len(trials)}] {trial}: {result}")

    if (jobs := min(jobs, len(waiting))) > 1:
        _train_together(waiting, jobs, reporter, finished)
        return
    for trial in waiting:
        reporter.note(f"Training {trial}")
        _train(trial, _threads(trial), reporter)
        finished(trial)


def _threads(trial: Trial) -> int:
    return int(trial.entry.settings.get("threads") or torch.get_num_threads())


def _train(trial: Trial, threads: int, reporter: Reporter | None = None) -> None:
    settings = trial.entry.settings | {"seed": trial.seed, "threads": threads}
    try:
        if RunFolder(trial.path).config.exists():
            machine = {key: settings[key] for key in MACHINE_SETTINGS if key in settings}
            training.resume(trial.path, machine, reporter=reporter)
        else:
            training.train(Config.from_dict(settings), trial.path, reporter=reporter)
    except InputError as error:
        raise InputError(f"{trial}: {error}") from None
    except Stopped as stop:
        if stop.resumable:
            raise
        trial.divergence.write_text(f"{stop}\n", encoding="utf-8")


def _train_together(
    trials: Sequence[Trial], jobs: int, reporter: Reporter, finished: Callable[[Trial], None]
) -> None:
    context = multiprocessing.get_context("spawn")
    waiting = deque(trials)
    running: dict[Any, tuple[Trial, BaseProcess]] = {}
    with StopRequest() as stop:
        try:
            while (waiting or running) and not stop.signal:
                while waiting and len(running) < jobs:
                    trial, (ours, theirs) = waiting.popleft(), context.Pipe()
                    threads = max(1, _threads(trial) // jobs)
                    process = context.Process(target=_child, args=(trial, threads, theirs))
                    process.start()
                    theirs.close()
                    running[ours] = trial, process
                    reporter.note(f"Training {trial}")
                for pipe in wait(list(running), timeout=0.2):
                    trial, ended = running.pop(pipe)
                    failure = _outcome(pipe, trial, ended)
                    if failure is None:
                        finished(trial)
                    elif not stop.signal:
                        raise failure
        finally:
            for pipe in running:
                pipe.close()  # its child saves and leaves; on Windows `terminate` would kill it
            for _, child in running.values():
                child.join()
    if stop.signal:
        raise Stopped("Stopped and saved.", trials[0].path, stop.signal)


def _outcome(pipe: Any, trial: Trial, process: BaseProcess) -> Exception | None:
    try:
        failure: Exception | None = pipe.recv()
    except EOFError:
        failure = OSError(f"the training of {trial} ended unexpectedly; try fewer --jobs")
    process.join()
    pipe.close()
    return failure


def _child(trial: Trial, threads: int, pipe: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # outside the training, the parent answers Ctrl-C
    threading.Thread(target=_follow_parent, args=(pipe,), daemon=True).start()
    failure: Exception | None = None
    try:
        _train(trial, threads)
    except (InputError, OSError) as error:
        failure = error
    except Stopped as stop:
        failure = OSError(f"{trial}: {str(stop).removeprefix('error: ')}")
    with suppress(OSError):  # the parent may no longer listen
        pipe.send(failure)


def _follow_parent(pipe: Connection) -> None:
    """Save and leave when the parent hangs up or is killed, so that a resume finds no lock."""
    with suppress(EOFError, OSError):
        pipe.recv()
    signal.raise_signal(signal.SIGTERM)  # unlike `os.kill`, this runs the handler on Windows too
