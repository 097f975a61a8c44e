"""`python -m benchmarks.gpu` runs the GPU tests, then the benchmarks beside their peers, and writes one table."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from xml.etree import ElementTree

import lightning
import torch

ROOT = Path(__file__).parent.parent
# The project's own filters name packages and messages of the versions that it pins.
WARNINGS = "filterwarnings=error::lightning_gradkit.GradKitWarning"
HEADER = "| Work | Peer | Peer's | Ours | Result |\n|---|---|---|---|---|"


def python(*arguments, device, output):
    environment = {**os.environ, "BENCHMARK_DEVICE": device, "PYTHONUNBUFFERED": "1"}
    if device == "cpu":
        environment["CUDA_VISIBLE_DEVICES"] = ""
    return subprocess.Popen([sys.executable, *arguments], cwd=ROOT, env=environment, stdout=output, text=True)


def run_tests(files, device):
    """All files at once, each in a process of its own. Returns a row for each, and whether all passed."""
    rows, passed = [], True
    with tempfile.TemporaryDirectory() as folder:
        running = []
        for file in files:
            log, report = Path(folder, f"{file.stem}.log"), Path(folder, f"{file.stem}.xml")
            options = "-q", "--tb=short", "-p", "no:cacheprovider", "-o", WARNINGS, f"--junitxml={report}"
            with log.open("w") as output:
                process = python(
                    "-m", "pytest", file, *options, f"--basetemp={folder}/{file.stem}", device=device, output=output
                )
            running.append((file, process, log, report))
        for file, process, log, report in running:
            passed &= process.wait() == 0
            print(log.read_text(), flush=True)
            rows.append(f"| Tests in `{file.name}` | | | | {outcome(report)} |")
    return rows, passed


def outcome(report):
    if not report.exists():
        return "crashed"
    counts = ElementTree.parse(report).find("testsuite").attrib
    failed, skipped = int(counts["failures"]) + int(counts["errors"]), int(counts["skipped"])
    parts = {"passed": int(counts["tests"]) - failed - skipped, "failed": failed, "skipped": skipped}
    return ", ".join(f"{count} {name}" for name, count in parts.items() if count)


def run_benchmarks(device):
    process, rows = python("-m", "benchmarks.accelerator", device=device, output=subprocess.PIPE), []
    for line in process.stdout:
        print(line, end="", flush=True)
        rows += [line.rstrip()] if line.startswith("|") else []
    return rows, process.wait() == 0


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("gpu-results.md"), help="where to write the table")
    parser.add_argument("--rehearse", action="store_true", help="run at a tiny size on the CPU, to check this code")
    options = parser.parse_args()
    if not (options.rehearse or torch.cuda.is_available()):
        sys.exit(f"torch {torch.__version__} finds no CUDA device. Run this on a machine that has one.")
    began, device = time.monotonic(), "cpu" if options.rehearse else "cuda"
    files = sorted(ROOT.glob("tests/gpu/test_compile.py" if options.rehearse else "tests/gpu/test_*.py"))
    test_rows, tests_passed = run_tests(files, device)
    benchmark_rows, benchmarks_ran = run_benchmarks(device)
    name = "A rehearsal on the CPU, whose figures mean nothing" if options.rehearse else torch.cuda.get_device_name()
    versions = f"torch {torch.__version__}, Lightning {lightning.__version__}"
    title = f"{name}. {versions}. The run took {time.monotonic() - began:.0f} s.\n"
    options.output.write_text("\n".join([title, HEADER, *test_rows, *benchmark_rows, ""]))
    print(f"\n{options.output.read_text()}\nWritten to {options.output}.")
    if not (tests_passed and benchmarks_ran):
        sys.exit("A test failed." if benchmarks_ran else "A benchmark failed.")


if __name__ == "__main__":
    main()
