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
_OPTIONS = "--quiet --no-header --no-annotate --python-platform x86_64-manylinux_2_36"
_PYTHON_VERSIONS = ("3.11", "3.12")


def environments(app: Path) -> dict[Path, list[Path]]:
    """Return the requirements files behind each lock file.

    Those of vendors' indexes stay out, and so do those with ranges, for others' environments.
    """
    found = {app / "constraints.txt": [ROOT / "requirements-dev.txt"]}
    for file in sorted(app.glob("requirements*.txt")):
        text = file.read_text()
        if "--extra-index-url" in text or "# replaces:" in text or ">=" in text:
            continue
        if "# environment:" in text:
            found[file.with_name(file.name.replace("requirements", "constraints"))] = [file]
        else:
            found[app / "constraints.txt"].append(file)
    return found


def resolve(files: list[Path], python: str, preferred: str, options: list[str]) -> list[str]:
    """Return a pin for each package that the files need, as in `preferred` where that fits."""
    with TemporaryDirectory() as scratch:
        output = Path(scratch, "locked.txt")
        output.write_text(preferred)
        command = [sys.executable, "-m", "uv", "pip", "compile", *_OPTIONS.split(), *options]
        command += ["--python-version", python, "--output-file", str(output)]
        subprocess.run([*command, *map(str, files)], check=True)
        return output.read_text().splitlines()


def python_versions(files: list[Path]) -> list[str]:
    """Return the versions of Python on which the files are installed, the oldest first."""
    text = "\n".join(file.read_text() for file in files)
    return re.findall(r"^# python: (.*)", text, re.MULTILINE) or list(_PYTHON_VERSIONS)


def lock(target: Path, files: list[Path], options: list[str]) -> None:
    """Write the oldest Python's pins, and those of packages that only a later one needs."""
    oldest, *later = python_versions(files)
    stored = target.read_text() if target.exists() else ""
    pins = {pin.partition("==")[0]: pin for pin in resolve(files, oldest, stored, options)}
    for python in later:
        for pin in resolve(files, python, stored, options):
            pins.setdefault(pin.partition("==")[0], pin)
    write_text(target, _HEADER + "".join(f"{pins[name]}\n" for name in sorted(pins)))


if __name__ == "__main__":
    options = [word for word in sys.argv[1:] if word.startswith("--")]
    for name in (word for word in sys.argv[1:] if word not in options):
        for target, files in environments(ROOT / name).items():
            lock(target, files, options)
            print(f"Wrote {target.relative_to(ROOT)}")
