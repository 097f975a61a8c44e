import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.integration


def gpu_command(*arguments):
    command = [sys.executable, "-m", "benchmarks.gpu", *arguments]
    environment = {**os.environ, "CUDA_VISIBLE_DEVICES": ""}
    return subprocess.run(command, cwd=Path(__file__).parent.parent, env=environment, capture_output=True, text=True)


def test_without_a_gpu_it_says_so_and_fails():
    result = gpu_command()
    assert result.returncode
    assert "finds no CUDA device" in result.stderr


def test_a_rehearsal_writes_one_table(tmp_path):
    result = gpu_command("--rehearse", "--output", tmp_path / "table.md")
    assert not result.returncode, result.stdout + result.stderr
    title, _, *rows = (tmp_path / "table.md").read_text().splitlines()
    assert "rehearsal" in title
    assert {row.count("|") for row in rows} == {6}
    for work in ("Tests in", "The pack, 152M", "Histograms", "Norm clipping and guard, 2,000"):
        assert any(row.startswith(f"| {work}") for row in rows)


def test_what_is_still_running_at_the_time_limit_is_killed_and_named(tmp_path):
    result = gpu_command("--rehearse", "--seconds", "0.2", "--output", tmp_path / "table.md")
    assert result.returncode
    assert (tmp_path / "table.md").read_text().count("timed out") == 2
