"""Check, time, tune and test anypca on a GPU in ten minutes, in order of priority.

It needs no network and no installation of anypca, and saves each result as soon as it has it.
"""

import argparse
import contextlib
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

from benchmarks import machine, runner, steps

# Each step's relative duration, in order. With a timeout of ten minutes, the unit is a second.
TIME_WEIGHTS = {"report": 60, "accuracy": 90, "comparison": 200, "tuning": 100, "tests": 150}
DOWNLOAD_SCRIPT = "from benchmarks import datasets; datasets.load_token_embeddings()"


def main(arguments=None):
    start_time = time.monotonic()
    options = parse_arguments(arguments)
    stem = runner.get_output_stem(options.output_directory, "cuda", options.dry_run)
    if any(stem.with_suffix(suffix).exists() for suffix in runner.OUTPUT_SUFFIXES):
        sys.exit(
            f"output_directory={options.output_directory} contains an earlier run. Pass another "
            "directory, or delete that run."
        )
    machine.require_dependencies()
    command = "python -m benchmarks.gpu OUTPUT_DIRECTORY" + " --dry-run" * options.dry_run
    command += f" --only {' '.join(options.only)}" if options.only else ""

    with runner.interrupt_on_sigterm(), contextlib.ExitStack() as download:
        if not options.embeddings:
            # It is stopped when the first step ends, so a machine with no network loses no time.
            download_command = [sys.executable, "-c", DOWNLOAD_SCRIPT]
            download.enter_context(runner.start_process(download_command, subprocess.DEVNULL))
        gpu_names = machine.detect_gpus(options.dry_run)
        hardware = machine.describe_hardware(gpu_names)
        run = runner.Run(stem, command, hardware, machine.get_versions(), options.dry_run)
        deadline = runner.compute_deadline(start_time, options.timeout_minutes)
        run.execute_steps(plan_steps(list(gpu_names), options), deadline, download.close)
    return not run.has_passed


def plan_steps(backends, options):
    data_options = [f"--embeddings={options.embeddings}"] if options.embeddings else []
    groups = {
        "report": [runner.Step("report", "anypca")],
        "accuracy": [steps.make_suite_step("million", "accuracy", "cuda", backends, *data_options)],
        "comparison": steps.make_comparison_steps("million", "cuda", backends),
        "tuning": [steps.make_suite_step("million", "tuning", "cuda", backends)],
        "tests": [steps.make_test_step("cuda", backends, is_smoke_test=options.dry_run)],
    }
    plan = []
    for name, group in groups.items():
        if name in (options.only or groups):
            factor = TIME_WEIGHTS[name] / sum(step.time_weight for step in group)
            plan += [step._replace(time_weight=factor * step.time_weight) for step in group]
    return plan


def parse_arguments(arguments):
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("output_directory", type=Path)
    parser.add_argument(
        "--timeout-minutes", type=runner.parse_minutes, default=10, help="default: 10"
    )
    parser.add_argument("--only", nargs="+", choices=TIME_WEIGHTS, help="run only these steps")
    parser.add_argument(
        "--embeddings", type=parse_matrix_path, help="a .npy matrix to use instead of the download"
    )
    parser.add_argument("--dry-run", action="store_true", help=runner.DRY_RUN_HELP)
    return parser.parse_args(arguments)


def parse_matrix_path(text):
    try:
        rows = np.lib.format.open_memmap(text, "r")
    except (OSError, ValueError) as error:
        message = f"cannot read {text}: {error}. Pass a file that numpy.save wrote."
        raise argparse.ArgumentTypeError(message) from None
    if rows.ndim != 2 or rows.dtype.kind not in "fiu":
        raise argparse.ArgumentTypeError(
            f"{text} has dtype {rows.dtype} and shape {rows.shape}. Pass a matrix of real numbers."
        )
    return Path(text).resolve()


if __name__ == "__main__":
    sys.exit(main())
