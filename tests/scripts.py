"""Running scripts as a user would."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
EXAMPLES = ROOT / "examples"


def python(*arguments, succeeds=True, **environment):
    """The script's output. It runs in the test's own folder."""
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        env={**os.environ, "OMP_NUM_THREADS": "1", **environment},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        timeout=280,
    )
    assert (done.returncode == 0) is succeeds, done.stdout[-4000:]
    return done.stdout
