"""make lock: writes each app's constraints.txt, with the version of every package that it needs.

Versions that are there already stay, unless --upgrade is given or a requirement forbids them.
"""

import re
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from common.files import write_text

ROOT = Path(__file__).resolve().parents[1]
_HEADER = "# Every version that an install may take. Written by `make lock`.\n"
_UV_OPTIONS = "--quiet --no-header --no-annotate --python-platform x86_64-manylinux_2_36"
_PYTHON_VERSIONS = ("3.11", "3.12")
# A requirements file with one of these is not locked. It needs a vendor's index, replaces
# packages of the main file, or states ranges for an environment that someone else has made.
_SIGNS_OF_UNLOCKED_FILE = ("--extra-index-url", "# replaces:", ">=")


def find_requirements(app: Path) -> dict[Path, list[Path]]:
    """Return each lock file of an app, with the requirements files that it covers.

    A file with the comment `# environment:` is installed apart, and so has a lock file to itself.
    """
    main_lock = app / "constraints.txt"
    requirements_by_lock = {main_lock: [ROOT / "requirements-dev.txt"]}
    for file in sorted(app.glob("requirements*.txt")):
        text = file.read_text()
        if any(sign in text for sign in _SIGNS_OF_UNLOCKED_FILE):
            continue
        if "# environment:" in text:
            separate_lock = file.with_name(file.name.replace("requirements", "constraints"))
            requirements_by_lock[separate_lock] = [file]
        else:
            requirements_by_lock[main_lock].append(file)
    return requirements_by_lock


def resolve(
    files: list[Path], python_version: str, old_pins: str, uv_options: list[str]
) -> list[str]:
    """Return a pin for each package that the files need, the old one where that still fits."""
    with TemporaryDirectory() as scratch:
        output = Path(scratch, "locked.txt")
        output.write_text(old_pins)  # uv prefers the versions that its output file has
        command = [sys.executable, "-m", "uv", "pip", "compile", *_UV_OPTIONS.split(), *uv_options]
        command += ["--python-version", python_version, "--output-file", str(output)]
        subprocess.run([*command, *map(str, files)], check=True)
        return output.read_text().splitlines()


def list_python_versions(files: list[Path]) -> list[str]:
    """Return the version that a `# python:` comment demands, or else all, the oldest first."""
    text = "\n".join(file.read_text() for file in files)
    demanded = re.findall(r"^# python: (.*)", text, re.MULTILINE)
    return demanded or list(_PYTHON_VERSIONS)


def write_lock(target: Path, files: list[Path], uv_options: list[str]) -> None:
    """Write the lock file `target`, with a pin for each package that the requirements need.

    A package gets the version that suits the oldest Python. Later Pythons only add packages.
    """
    old_pins = target.read_text() if target.exists() else ""
    pins: dict[str, str] = {}
    for python_version in list_python_versions(files):
        for pin in resolve(files, python_version, old_pins, uv_options):
            package, _, _ = pin.partition("==")
            pins.setdefault(package, pin)
    write_text(target, _HEADER + "".join(f"{pins[package]}\n" for package in sorted(pins)))


def main(words: list[str]) -> None:
    """Lock the folders that `words` name. Options among them, such as --upgrade, go to uv."""
    uv_options = [word for word in words if word.startswith("--")]
    folders = [word for word in words if not word.startswith("--")]
    for folder in folders:
        for target, files in find_requirements(ROOT / folder).items():
            write_lock(target, files, uv_options)
            print(f"Wrote {target.relative_to(ROOT)}")


if __name__ == "__main__":
    main(sys.argv[1:])
