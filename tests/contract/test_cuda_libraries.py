"""The CUDA libraries that are locked hold code for every card that docs/hardware.md promises."""

import mmap
import re
import struct
import subprocess
import sys
import zipfile
from importlib.util import find_spec
from pathlib import Path

import pytest

from common import machine
from tests.contract.conftest import UNDER_TEST
from tests.contract.driver import ROOT

CARDS = (60, 61, 70, 75, 80, 86, 89, 90, 100, 120)  # compute capabilities, from the P100 on
OLDEST = {"tensorflow_vnet": 60, "tensorflow_epl_resnet": 60, "pytorch_fixres_npu": 75}
WITH_KERNELS = re.compile(r"nvidia-(cublas|cudnn|cufft|curand|cusolver|cusparse|nccl)(-cu\d+)?")
# cuBLASLt and cuDNN's engines have kernels for tensor cores, which only later cards use.
NEEDED = re.compile(r"lib(cublas|cudnn_(ops|cnn)|cufft|curand|cusolver|cusparse|nccl)\.so[.\d]*")
FAT_BINARY, PTX, CUBIN = struct.pack("<IHH", 0xBA55ED50, 1, 16), 1, 2


def architectures(library):
    """Return the kind and the compute capability of each entry in a library's fat binaries."""
    found = set()
    with library.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as content:
        end = 0
        while (start := content.find(FAT_BINARY, end)) >= 0:
            at, end = start + 16, start + 16 + struct.unpack_from("<Q", content, start + 8)[0]
            while at < end:
                kind, header, payload, capability = struct.unpack_from("<H2xIQ12xI", content, at)
                found.add((kind, capability))
                at += header + payload
    return found


def runs_on(card, entries):
    """A cubin serves later cards of its generation, and PTX all later ones."""
    return any(
        own <= card and (kind == PTX or (kind == CUBIN and own // 10 == card // 10))
        for kind, own in entries
    )


@pytest.mark.release
@pytest.mark.parametrize("app", [app.name for app in UNDER_TEST if app.name in OLDEST])
def test_the_locked_libraries_serve_every_promised_card(app, tmp_path):
    locked, unserved = machine.read_pins(ROOT / app / "constraints.txt"), {}
    for package in filter(WITH_KERNELS.fullmatch, locked):
        download = ["download", "-q", "--no-deps", "-d", tmp_path, f"{package}=={locked[package]}"]
        subprocess.run([sys.executable, "-m", "pip", *download], check=True)
        (wheel,) = tmp_path.glob("*.whl")
        with zipfile.ZipFile(wheel) as archive:
            for name in archive.namelist():
                if NEEDED.fullmatch(short := name.rpartition("/")[2]):
                    entries = architectures(library := tmp_path / archive.extract(name, tmp_path))
                    unserved[short] = [
                        c for c in CARDS if c >= OLDEST[app] and not runs_on(c, entries)
                    ]
                    library.unlink()
        wheel.unlink()
    assert len(unserved) == 8 and not any(unserved.values()), unserved


@pytest.mark.release
@pytest.mark.parametrize("app", [app.name for app in UNDER_TEST if app.name == "mindspore_slb"])
@pytest.mark.parametrize(
    ("library", "native_cards"),
    [("gpu/libcuda_ops.so.11", [60, 61, 70, 75, 80, 86, 89]), ("gpu11.6/libnccl.so.2", [60, 61])],
)
def test_mindspores_libraries_serve_the_cards_that_the_manual_names(app, library, native_cards):
    """MindSpore's wheel brings its kernels and its NCCL. The driver compiles them for the rest."""
    entries = architectures(Path(find_spec("mindspore").origin).parent / "lib/plugin" / library)
    cubins = {(kind, capability) for kind, capability in entries if kind == CUBIN}
    assert [card for card in CARDS if runs_on(card, cubins)] == native_cards
    assert all(runs_on(card, entries) for card in CARDS)
    assert not runs_on(53, entries)  # the last card before the P100
