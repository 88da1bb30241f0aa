"""The doctor command's checks. Each prints what it found and returns the problems."""

from collections.abc import Mapping
from pathlib import Path

from common import machine
from common.errors import UsageError


def check_packages(files: list[Path], also_called: Mapping[str, str] | None = None) -> list[str]:
    """Check installed versions.

    Later files override earlier ones; `also_called` names other builds.
    """
    print("\n".join(machine.describe()))
    print(f"python {machine.find_versions(())['python']} (tested: 3.11 and 3.12)")
    problems = []
    pins = {name: pin for file in files for name, pin in machine.read_pins(file).items()}
    for package, needed in pins.items():
        other = (also_called or {}).get(package, package)
        found = machine.find_version(package) or machine.find_version(other)
        print(f"{package} {found or 'is missing'} (needed: {needed})")
        if needed not in (found, (found or "").partition("+")[0]):
            problems.append(f"{package} is {found or 'missing'}: pip install {package}=={needed}")
    return problems


def conclude(problems: list[str]) -> None:
    if problems:
        count = "1 problem" if len(problems) == 1 else f"{len(problems)} problems"
        raise UsageError("\n- ".join([f"{count}:", *problems]))
    print("No problems found.")
