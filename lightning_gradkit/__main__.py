"""`python -m lightning_gradkit report CHECKPOINT... -o PAGE`"""

import argparse
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

from lightning_gradkit.callbacks.report import FILE_NAME
from lightning_gradkit.report import page
from lightning_gradkit.report.checkpoints import load_run
from lightning_gradkit.report.run import Run
from lightning_gradkit.trainer.files import write_atomically

# Each run has a colour of its own in the shared chart.
MOST_RUNS = 10


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m lightning_gradkit")
    purpose = "Draw the report of one run, or of several side by side, from checkpoints. No code in them is run."
    report = parser.add_subparsers(required=True, dest="command").add_parser(
        "report", help=purpose, description=purpose
    )
    report.add_argument("checkpoints", nargs="+", metavar="CHECKPOINT", help="saved with GradKit or GradientReport")
    report.add_argument("-o", "--output", default=FILE_NAME, metavar="PAGE", help="default: %(default)s")
    options = parser.parse_args(arguments)
    paths, output = options.checkpoints, options.output

    if len(paths) > MOST_RUNS:
        _fail(f"A page holds at most {MOST_RUNS} runs, but {len(paths)} checkpoints were given. Name fewer.")
    folder, name = os.path.split(output)
    if not name or os.path.isdir(output):
        _fail(f"{output}: It is a folder. Give `-o` the name of a file, such as page.html.")
    if name.endswith(".ckpt") or os.path.realpath(output) in map(os.path.realpath, paths):
        _fail(f"{output}: The page would take a checkpoint's place. Give `-o` another name, such as page.html.")
    content = page.render([_load(path) for path in paths])
    try:
        write_atomically(folder or ".", name, content)
    except (OSError, ValueError, ImportError) as error:
        _fail(f"{output}: The page can't be written: {error}. Give `-o` another path.")
    print(f"Wrote {output}")


def _load(path: str) -> Run:
    try:
        return load_run(path)
    except ValueError as error:
        _fail(f"{path}: {error}")


def _fail(message: str) -> NoReturn:
    # A file's name or content may hold line breaks, and codes that a terminal would act on.
    sys.exit("error: " + "".join(letter if letter.isprintable() else " " for letter in message))


if __name__ == "__main__":
    main()
