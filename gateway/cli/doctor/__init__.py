"""`doctor`: checks this machine, and says what to do about each problem."""

import argparse
import platform
from importlib.metadata import version

from gateway import __version__
from gateway.cli.doctor.machine import Finding, check_device, check_hub, check_kernels, check_plans, check_redis
from gateway.cli.doctor.real_weights import check_models
from gateway.cli.selection import select, survey_for
from gateway.config.cpus import usable_cpus
from gateway.errors import SetupError


def run_doctor(arguments: argparse.Namespace) -> bool:
    """Checks this machine.

    Prints a report that can be pasted into an issue. Returns whether `serve` would work with these arguments.
    """
    libraries = ", ".join(f"{name} {version(name)}" for name in ("torch", "transformers"))
    print(f"omni-gateway {__version__}, Python {platform.python_version()}, {libraries}")
    print(f"{platform.platform()}, {usable_cpus()} processors\n")
    findings: list[Finding] = []

    def report(*more: Finding) -> bool:
        """Prints the findings. False if any is a failure."""
        for finding in more:
            print(finding, flush=True)
        findings.extend(more)
        return all(finding.status != "FAIL" for finding in more)

    survey = survey_for(arguments)
    report(*check_device(survey), check_redis(arguments.redis))
    if arguments.voices_redis:
        report(check_redis(arguments.voices_redis, for_voices=True))
    try:
        selection = select(arguments, survey)
    except SetupError as error:
        return report(Finding("FAIL", "Models", str(error)))
    if gpu := next((device for device, _ in selection.workers if device != "cpu"), None):
        report(check_kernels(gpu))
    loaders = [loader for _, group in selection.workers for loader in group if not loader.is_remote]
    report(Finding("ok", "Preset", f"The best that this machine can hold is `{selection.best_preset}`."))
    if report(*check_hub(loaders)) and report(*check_plans(selection)) and arguments.model:
        for finding in check_models(selection):
            report(finding)
    return all(finding.status != "FAIL" for finding in findings)
