"""The doctor command's checks. Each prints what it found and returns the problems."""

from collections.abc import Mapping
from pathlib import Path

from common import machine
from common.errors import UsageError


def check_packages(files: list[Path], also_called: Mapping[str, str] | None = None) -> list[str]:
    """Print the installed versions, and return a problem for each that is not the pinned one.

    `files` are requirements files, of which later ones override earlier ones. `also_called` maps a
    package to the name of another build of it, which will do as well.
    """
    print("\n".join(machine.describe()))
    print(f"python {machine.find_versions(())['python']} (tested: 3.11 and 3.12)")
    pins: dict[str, str] = {}
    for file in files:
        pins |= machine.read_pins(file)
    problems = []
    for package, needed in pins.items():
        installed = machine.find_version(package)
        if not installed and also_called and package in also_called:
            installed = machine.find_version(also_called[package])
        print(f"{package} {installed or 'is missing'} (needed: {needed})")
        without_build_tag = (installed or "").partition("+")[0]  # such as +cpu
        if needed not in (installed, without_build_tag):
            remedy = f"pip install {package}=={needed}"
            problems.append(f"{package} is {installed or 'missing'}: {remedy}")
    return problems


def conclude(problems: list[str]) -> None:
    """End the doctor command: fail with the list of problems, or say that there are none."""
    if problems:
        count = "1 problem" if len(problems) == 1 else f"{len(problems)} problems"
        raise UsageError("\n- ".join([f"{count}:", *problems]))
    print("No problems found.")
