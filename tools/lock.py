"""make lock: writes each app's constraints.txt, with the version of every package that it needs.

Versions that are there already stay, unless --upgrade is given or a requirement forbids them.
"""

import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from common.files import write_text

ROOT = Path(__file__).resolve().parents[1]
_HEADER = "# Every version that an install may take. Written by `make lock`.\n"
_OPTIONS = """--quiet --no-header --no-annotate --python-version 3.11
    --python-platform x86_64-manylinux_2_36"""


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


def lock(target: Path, files: list[Path], options: list[str]) -> None:
    with TemporaryDirectory() as scratch:
        output = Path(scratch, "locked.txt")
        output.write_text(target.read_text() if target.exists() else "")
        command = [sys.executable, "-m", "uv", "pip", "compile", *_OPTIONS.split(), *options]
        subprocess.run([*command, "--output-file", str(output), *map(str, files)], check=True)
        write_text(target, _HEADER + output.read_text())


if __name__ == "__main__":
    options = [word for word in sys.argv[1:] if word.startswith("--")]
    for name in (word for word in sys.argv[1:] if word not in options):
        for target, files in environments(ROOT / name).items():
            lock(target, files, options)
            print(f"Wrote {target.relative_to(ROOT)}")
