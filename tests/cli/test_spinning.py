"""How long torch's idle threads spin, as GNU OpenMP itself reports it."""

import os
import re
import subprocess
import sys

import pytest

from graphattn.cli.spinning import spin_briefly

CHOICES = ("GOMP_SPINCOUNT", "OMP_WAIT_POLICY")
UNCHOSEN = {name: value for name, value in os.environ.items() if name not in CHOICES}


@pytest.mark.slow
def test_the_command_sets_it_before_torch_loads():
    done = subprocess.run(
        [sys.executable, "-m", "graphattn", "bench", "no-such-target"],
        env=UNCHOSEN | {"OMP_DISPLAY_ENV": "verbose"},
        capture_output=True,
        text=True,
    )
    counts = set(re.findall(r"GOMP_SPINCOUNT = '(\d+)'", done.stderr))
    if not counts:
        pytest.skip("this torch does not use GNU OpenMP")
    assert counts == {"3000"}


@pytest.mark.parametrize("choice", [{"GOMP_SPINCOUNT": "7"}, {"OMP_WAIT_POLICY": "active"}])
def test_a_users_choice_stands(monkeypatch, choice):
    monkeypatch.setattr(os, "environ", dict(choice))
    spin_briefly()
    assert os.environ == choice


@pytest.mark.slow
def test_the_library_leaves_the_process_alone():
    code = "import os, graphattn.cli; graphattn.attention; print('GOMP_SPINCOUNT' in os.environ)"
    assert subprocess.check_output([sys.executable, "-c", code], env=UNCHOSEN).strip() == b"False"
