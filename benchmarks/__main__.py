"""Run one benchmark suite, then the device's tests. See also `python -m benchmarks.gpu`."""

import argparse
import math
import sys
import time
from pathlib import Path

from benchmarks import machine, runner, steps
from benchmarks.backends import DEVICE_BACKENDS
from benchmarks.workloads import SUITES

CPU_ONLY_SUITES = ("streams", "solvers", "interfaces")
CUDA_ONLY_SUITES = ("million", "large", "tuning")


def main():
    start_time = time.monotonic()
    options = parse_arguments()
    device, suite, is_dry_run = options.device, options.suite, options.dry_run
    stem = runner.get_output_stem(options.output_directory, device, is_dry_run, suite)
    machine.require_dependencies()
    command = f"python -m benchmarks --device {device} --suite {suite}"
    command += " --skip-tests" * options.skip_tests + " --dry-run" * is_dry_run

    with runner.interrupt_on_sigterm():
        gpu_names = machine.detect_gpus(is_dry_run) if device == "cuda" else {}
        backends = list(gpu_names or DEVICE_BACKENDS[device])
        plan = steps.make_comparison_steps(suite, device, backends)
        if not options.skip_tests:
            is_smoke_test = is_dry_run or suite == "quick"
            plan.append(steps.make_test_step(device, backends, is_smoke_test))
        hardware = machine.describe_hardware(gpu_names)
        run = runner.Run(stem, command, hardware, machine.get_versions(), is_dry_run)
        timeout_minutes = options.timeout_minutes or (10 if device == "cuda" else math.inf)
        run.execute_steps(plan, runner.compute_deadline(start_time, timeout_minutes))
    if run.has_passed:  # the other files then hold everything that these two do
        run.journal_path.unlink()
        run.log_path.unlink()
    return not run.has_passed


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--device", choices=DEVICE_BACKENDS, default="cpu")
    parser.add_argument("--suite", choices=SUITES, default="headline")
    parser.add_argument("--skip-tests", action="store_true")
    parser.add_argument("--output-directory", type=Path, default=runner.RESULTS_DIRECTORY)
    parser.add_argument(
        "--timeout-minutes", type=runner.parse_minutes, help="default: 10 on CUDA, otherwise none"
    )
    parser.add_argument("--dry-run", action="store_true", help=runner.DRY_RUN_HELP)
    options = parser.parse_args()
    if options.device == "cpu" and options.dry_run:
        parser.error("--dry-run requires --device cuda.")
    if options.suite in (CUDA_ONLY_SUITES if options.device == "cpu" else CPU_ONLY_SUITES):
        parser.error(f"--suite {options.suite} does not support --device {options.device}.")
    return options


if __name__ == "__main__":
    sys.exit(main())
