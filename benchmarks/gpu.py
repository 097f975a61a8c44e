"""`python -m benchmarks.gpu` runs the GPU tests, then the benchmarks beside their peers, and writes one table."""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from xml.etree import ElementTree

import lightning
import torch

ROOT = Path(__file__).parent.parent
# The project's own filters name packages and messages of the versions that it pins.
WARNINGS = "filterwarnings=error::lightning_gradkit.GradKitWarning"
# NVIDIA's images turn TF32 on, whose rounding is far above the tests' tolerances.
NO_TF32 = {"NVIDIA_TF32_OVERRIDE": "0", "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE": "0"}
KILLED = "timed out, or was killed"
HEADER = "| Work | Peer | Peer's | Ours | Result |\n|---|---|---|---|---|"


@contextmanager
def python(*arguments, device, output, deadline, **variables):
    """A process that is killed, with its ranks, at the deadline or the block's end. Lightning outlives a SIGTERM."""
    environment = {**os.environ, "BENCHMARK_DEVICE": device, "PYTHONUNBUFFERED": "1", **variables}
    if device == "cpu":
        environment["CUDA_VISIBLE_DEVICES"] = ""
    command = [sys.executable, *arguments]
    with subprocess.Popen(command, cwd=ROOT, env=environment, stdout=output, text=True, start_new_session=True) as run:

        def kill():
            with suppress(ProcessLookupError):
                os.killpg(run.pid, signal.SIGKILL)

        timer = threading.Timer(deadline - time.monotonic(), kill)
        timer.start()
        try:
            yield run
        finally:
            timer.cancel()
            kill()


def run_tests(files, device, deadline):
    """All files at once, each in a process of its own. Returns a row for each, and whether all passed."""
    rows, passed = [], True
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        running = []
        for file in files:
            log, report = Path(folder, f"{file.stem}.log"), Path(folder, f"{file.stem}.xml")
            options = "-v", "--tb=short", "-p", "no:cacheprovider", "-o", WARNINGS, f"--junitxml={report}"
            arguments = "-m", "pytest", file, *options, f"--basetemp={folder}/{file.stem}"
            output = stack.enter_context(log.open("w"))
            process = stack.enter_context(
                python(*arguments, device=device, output=output, deadline=deadline, **NO_TF32)
            )
            running.append((file, process, log, report))
        for file, process, log, report in running:
            passed &= process.wait() == 0
            print(log.read_text(), flush=True)
            result = KILLED if process.returncode == -signal.SIGKILL else outcome(report)
            is_alone = file.name == "test_ranks.py" and torch.cuda.device_count() == 1
            rows.append(f"| Tests in `{file.name}`{', with one rank on NCCL' * is_alone} | | | | {result} |")
    return rows, passed


def outcome(report):
    if not report.exists():
        return "crashed"
    counts = ElementTree.parse(report).find("testsuite").attrib
    failed, skipped = int(counts["failures"]) + int(counts["errors"]), int(counts["skipped"])
    parts = {"passed": int(counts["tests"]) - failed - skipped, "failed": failed, "skipped": skipped}
    return ", ".join(f"{count} {name}" for name, count in parts.items() if count)


def run_benchmarks(device, deadline):
    rows = []
    with python("-m", "benchmarks.accelerator", device=device, output=subprocess.PIPE, deadline=deadline) as process:
        for line in process.stdout:
            print(line, end="", flush=True)
            rows += [line.rstrip()] if line.startswith("|") else []
        if process.wait() == -signal.SIGKILL:
            rows.append(f"| The other benchmarks | | | | {KILLED} |")
    return rows, process.returncode == 0


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("gpu-results.md"), help="where to write the table")
    parser.add_argument("--rehearse", action="store_true", help="run at a tiny size on the CPU, to check this code")
    parser.add_argument("--seconds", type=float, default=570, help="the time limit, of which the tests may take half")
    options = parser.parse_args()
    if not (options.rehearse or torch.cuda.is_available()):
        sys.exit(f"torch {torch.__version__} finds no CUDA device. Run this on a machine that has one.")
    began, device = time.monotonic(), "cpu" if options.rehearse else "cuda"
    files = sorted(ROOT.glob("tests/gpu/test_compile.py" if options.rehearse else "tests/gpu/test_*.py"))
    test_rows, tests_passed = run_tests(files, device, began + options.seconds / 2)
    benchmark_rows, benchmarks_ran = run_benchmarks(device, began + options.seconds)
    name = "A rehearsal on the CPU, whose figures mean nothing" if options.rehearse else torch.cuda.get_device_name()
    versions = f"torch {torch.__version__}, Lightning {lightning.__version__}"
    title = f"{name}. {versions}. The run took {time.monotonic() - began:.0f} s.\n"
    options.output.write_text("\n".join([title, HEADER, *test_rows, *benchmark_rows, ""]))
    print(f"\n{options.output.read_text()}\nWritten to {options.output}.")
    if not (tests_passed and benchmarks_ran):
        sys.exit("A test failed." if benchmarks_ran else "A benchmark failed.")


if __name__ == "__main__":
    main()
