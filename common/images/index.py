"""The index of a data set: one process makes it, and other ranks and later starts read it."""

import hashlib
import io
import os
import pickle
import secrets
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
from filelock import FileLock

from common import watchdog
from common.data import digests
from common.data.seen import Seen
from common.files import private_cache, write_bytes
from common.images.splits import ImageData
from common.protocols import ProcessGroup

_KEPT = 8  # indices in the cache
_PLAIN = {"ImageData", "Split", "Reading", "Seen", "Overlap", "Extent", "PosixPath"}
_PLAIN |= {"ndarray", "dtype", "_reconstruct", "_frombuffer", "scalar"}


class _DataOnly(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if name not in _PLAIN or module.partition(".")[0] not in ("common", "numpy", "pathlib"):
            raise pickle.UnpicklingError(f"{module}.{name} is no part of an index")
        return super().find_class(module, name)


def _digest(*values: object) -> str:
    digest = hashlib.sha256()
    pickler = pickle.Pickler(SimpleNamespace(write=digest.update))
    pickler.fast = True  # so that equal values give equal bytes
    pickler.dump(values)
    return digest.hexdigest()[:16]


def _read(file: Path) -> ImageData | None:
    with suppress(OSError):
        content = file.read_bytes()
        if content[:16] == digests.of_bytes(content[16:]).encode():
            data: ImageData = _DataOnly(io.BytesIO(content[16:])).load()
            return data
    return None


def _write(file: Path, data: ImageData) -> None:
    content = pickle.dumps(data)
    with suppress(OSError):  # without a cache, each rank and each start does the work itself
        write_bytes(file, digests.of_bytes(content).encode() + content)


@watchdog.busy()
def shared(group: ProcessGroup, make: Callable[[], ImageData]) -> ImageData:
    """Have the main rank `make` the data, and one rank of each machine that has another cache.

    The others wait for a lock, since a collective would give up before a large set is read.
    """
    if group.size == 1:
        return make()
    token = np.array([secrets.randbits(20) * group.is_main for _ in range(3)])
    with ExitStack() as stack:

        def lock() -> Path:
            name = digests.of_text(*token.astype(int).tolist())
            file = private_cache("index") / f"{name}.ranks"
            stack.enter_context(FileLock(file.with_suffix(".lock"), mode=0o600))
            return file

        file = None
        with suppress(OSError):
            file = lock() if group.is_main else None
        token = group.all_reduce_sum(token)
        with suppress(OSError):
            file = file or lock()
        if file and not file.exists():
            _write(file, data := make())
        else:
            stack.close()
            data = (file and _read(file)) or make()
    group.barrier()
    for path in (file, file.with_suffix(".lock")) if file else ():
        path.unlink(missing_ok=True)
    return data


@watchdog.busy()
def kept(
    listed: ImageData, record: Seen | None, rules: object, make: Callable[[], ImageData]
) -> ImageData:
    """Return `make()`, as it was kept if no listed file, no rule and no code has changed since.

    `record` is that of the weights. A run that resumes has the record that its data gave it.
    """
    versions = [*listed.train.versions, *listed.val.versions]
    try:
        folder = private_cache("index")
    except OSError:
        return make()
    if not all(versions):
        return make()
    code = max(file.stat().st_mtime_ns for file in Path(__file__).parents[1].rglob("*.py"))
    key = _digest(listed, rules, code, np.__version__)
    for file in folder.glob(f"{key}-*{_digest(record and record.to_bytes())}*.index"):
        if data := _read(file):
            return data
    data = make()
    if all(data.train.contents()) and all(data.val.contents()):  # an error may not last
        data.identity()
        records = (_digest(own and own.to_bytes()) for own in (record, data.record))
        _write(folder / f"{key}-{'-'.join(records)}.index", data)
        with suppress(OSError):
            for old in sorted(folder.glob("*.index"), key=os.path.getmtime)[:-_KEPT]:
                old.unlink()
    return data
