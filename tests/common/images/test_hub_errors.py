"""A download from the hub that fails names its cause. The hub here is a server on loopback."""

import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from tests.contract.driver import ROOT

PROGRAM = """from common.errors import run_for_exit_status
from common.images.tuning.pretrained import fetch_pretrained
run_for_exit_status(lambda: fetch_pretrained("timm/some"))"""


@pytest.mark.parametrize(
    ("status", "code", "offline", "said"),
    [
        (403, "", "", "403"),
        (404, "RepoNotFound", "", "Check the name"),
        (401, "GatedRepo", "", "HF_TOKEN"),
        (200, "", "1", "HF_HUB_OFFLINE is set"),
    ],
)
def test_the_cause_is_named(tmp_path, status, code, offline, said):
    pytest.importorskip("huggingface_hub")

    class Hub(BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(status)
            self.send_header("X-Error-Code", code)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        variables = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "NO_PROXY": "*"}
        variables |= {"HF_HUB_CACHE": str(tmp_path), "HF_HUB_OFFLINE": offline}
        command = [sys.executable, "-c", PROGRAM]
        done = subprocess.run(command, cwd=ROOT, env=os.environ | variables, capture_output=True)
        server.shutdown()
    assert said in done.stderr.decode()
    assert (b"Check the name" in done.stderr) == (status == 404)
