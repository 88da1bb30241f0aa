"""What the tests of the set-up scripts share: a way to call them, small wheels and an index."""

import os
import subprocess
import sys
import threading
import zipfile
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

from tests.contract.driver import ROOT

SETUP = ROOT / "common" / "setup.sh"
# Nothing listens on this port of the loopback device, so it stands for a network that is down.
UNREACHABLE = "http://127.0.0.1:1"


def environment(**variables):
    """Return this process's variables without any way to a real index or to uv's downloads."""
    inherited = {
        name: value
        for name, value in os.environ.items()
        if name not in ("PYTHON", "REPRISE_VENVS")
        and not name.startswith(("PIP_", "UV_"))
        and not name.lower().endswith("_proxy")
    }
    python_folder = os.path.dirname(os.path.realpath(sys.executable))
    offline = {
        "PATH": f"{python_folder}{os.pathsep}{os.environ['PATH']}",  # it may be a downloaded one
        "PIP_CONFIG_FILE": os.devnull,
        "PIP_NO_INDEX": "1",
        "PIP_NO_CACHE_DIR": "1",
        "UV_PYTHON_INSTALL_MIRROR": UNREACHABLE,
        "UV_HTTP_RETRIES": "0",
    }
    return inherited | offline | {name: str(value) for name, value in variables.items()}


def set_up(app, requirements, **variables):
    if requirements:
        (app / "requirements.txt").write_text(requirements)
    env = environment(**variables)
    return subprocess.run(["bash", SETUP, app], env=env, capture_output=True, text=True)


def run_script(script, *words, cwd=None, **variables):
    """Run lines of bash that can call the set-up's functions, under run.sh's options."""
    command = ["bash", "-c", f'set -euo pipefail; source "{SETUP}"; {script}', "bash", *words]
    env = environment(**variables)
    return subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)


def write_wheel(folder, name, requires=()):
    """Write version 1 of a package with one empty module."""
    folder.mkdir(parents=True, exist_ok=True)
    metadata = ["Metadata-Version: 2.1", f"Name: {name}", "Version: 1"]
    metadata += [f"Requires-Dist: {requirement}" for requirement in requires]
    with zipfile.ZipFile(folder / f"{name}-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr(f"{name}.py", "")
        wheel.writestr(f"{name}-1.dist-info/METADATA", "\n".join(metadata))
        wheel.writestr(f"{name}-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        wheel.writestr(f"{name}-1.dist-info/RECORD", "")


class Index(SimpleHTTPRequestHandler):
    def do_GET(self):
        if self.path.startswith("/private"):
            self.send_error(401)
        else:
            super().do_GET()

    def log_message(self, *_):
        """Keep the requests out of the tests' output."""


@contextmanager
def serve(folder):
    """Yield the address of a folder on the loopback device. /private wants a login."""
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Index, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
