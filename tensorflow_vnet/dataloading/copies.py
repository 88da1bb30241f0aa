"""Finding the scans that are one another's copies: converted, saved again or resampled.

Equal voxels prove a copy. Among the other scans, a perceptual hash proposes pairs and their noise
decides, since the scans of one body part all look alike from afar.

`contents` always has the digest of each case's files, which is its key in the cache.
"""

import json
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from common.data import digests, perceptual_hashes, threads
from common.data.perceptual_hashes import Hashes
from tensorflow_vnet.dataloading.task import Case, Task
from tensorflow_vnet.imaging.files import reading
from tensorflow_vnet.imaging.files.reading import Rules
from tensorflow_vnet.imaging.files.volumes import BadFileError

_READERS = 2  # each holds a whole scan
_MAX_HASH_DISTANCE = 32  # bits
_MAX_CANDIDATES = 3  # of each scan
_MAX_COMPARED_SIDE = 48
_MAX_DIFFERENCE = 0.22  # at any place, as a share of the range of the values
_MIN_NOISE_AGREEMENT = 0.5
_MIN_NOISE_POWER = 1e-6

Voxels = NDArray[np.float32]


class Copies(NamedTuple):
    voxel_digests: list[str]  # of each case's first channel; "" if it cannot be read
    hashes: Hashes
    near_pairs: list[list[int]]  # the copies whose voxels are not equal
    look_alikes: list[int]  # the cases that resemble one of which they are no copy


def _read_first_channel(case: Case) -> Voxels | None:
    """Return a scan's first channel as (x, y, z, 1), or None if it cannot be read."""
    try:
        # `is_literal` skips the checks of the header's geometry, since only the voxels matter.
        return np.ascontiguousarray(case.source.read(is_literal=True).voxels[..., :1])
    except BadFileError:
        return None  # it is reported where it is used


def _extract_fine_detail(voxels: Voxels) -> Voxels:
    """Return the second differences along each axis, which are mostly noise."""
    return np.concatenate([np.diff(voxels, 2, axis).ravel() for axis in range(voxels.ndim)])


def _measure_noise_agreement(first: Voxels, second: Voxels) -> float:
    """Return how well two scans' fine detail agrees away from edges, from -1 to 1."""
    first_detail = _extract_fine_detail(first)
    second_detail = _extract_fine_detail(second)
    stronger = np.maximum(np.abs(first_detail), np.abs(second_detail))
    is_flat = stronger <= 2 * np.median(stronger)
    first_noise = first_detail[is_flat]
    second_noise = second_detail[is_flat]
    powers = [float(noise @ noise) for noise in (first_noise, second_noise)]
    if max(powers) <= _MIN_NOISE_POWER * len(first_noise):
        return 0.0
    # Like a correlation, but it also falls if one scan's noise is stronger than the other's.
    return 2 * float(first_noise @ second_noise) / sum(powers)


def is_near_copy(first: Voxels, second: Voxels) -> bool:
    """Return whether two scans agree everywhere, and also in their noise."""
    shape = np.minimum(first.shape[:3], second.shape[:3]).clip(max=_MAX_COMPARED_SIDE).tolist()
    # Shrink both to one small grid. The result has the channels first, and there is only one.
    first = perceptual_hashes.average_onto(first, shape)[0]
    second = perceptual_hashes.average_onto(second, shape)[0]
    if np.abs(first - second).max() > _MAX_DIFFERENCE * max(np.ptp(first), np.ptp(second)):
        return False
    return _measure_noise_agreement(first, second) > _MIN_NOISE_AGREEMENT


def _compare_candidates(cases: Sequence[Case], hashes: Hashes) -> dict[tuple[int, int], bool]:
    """Return, for pairs of indices of cases with similar hashes, whether they are copies.

    Each scan is compared with its nearest candidates in turn, until one proves to be no copy.
    """
    candidates = defaultdict(list)
    for first, second, _ in perceptual_hashes.find_near_pairs(hashes, _MAX_HASH_DISTANCE).tolist():
        candidates[first].append((first, second))
        candidates[second].append((first, second))
    is_copy: dict[tuple[int, int], bool] = {}
    for pairs in threads.create_progress_bar("comparing", candidates.values()):
        for pair in pairs[:_MAX_CANDIDATES]:
            if pair not in is_copy:
                one, other = (_read_first_channel(cases[item]) for item in pair)
                is_copy[pair] = one is not None and other is not None and is_near_copy(one, other)
            if not is_copy[pair]:
                break
    return is_copy


def _hash_scans(cases: Sequence[Case], contents: Sequence[str]) -> tuple[list[str], Hashes]:
    """Return each scan's digest of voxels and its perceptual hash, from the cache if possible.

    A scan that cannot be read has an empty digest and a hash of zeros.
    """

    def hash_scan(item: int) -> str:
        """Return the text to cache for a case: its digest, a space, and its hash in hexadecimal."""
        voxels = _read_first_channel(cases[item])
        if voxels is None:
            return digests.UNREADABLE
        digest = perceptual_hashes.digest_values(voxels)
        # A single slice is hashed as an image, since it has no frequencies across slices.
        values = voxels.squeeze(voxels.shape.index(1)) if 1 in voxels.shape[:3] else voxels
        return f"{digest} {perceptual_hashes.hash_values(values).hex()}"

    place = cases[0].image.parent
    voxel_digests = []
    hashes = []
    for text in digests.compute_cached("hashing scans", place, contents, hash_scan, _READERS):
        digest, _, hexadecimal = ("" if text == digests.UNREADABLE else text).partition(" ")
        voxel_digests.append(digest)
        hashes.append(
            bytes.fromhex(hexadecimal) or perceptual_hashes.create_blank_hashes(1).tobytes()
        )
    return voxel_digests, perceptual_hashes.stack(hashes)


def digest_later_channels(task: Task, contents: Sequence[str]) -> list[list[str]]:
    """Return the digests of each case's channels but the first. A blank channel has none."""

    def digest_case(item: int) -> str:
        """Return the digests of one case's later channels as JSON, for the cache."""
        rules = Rules(is_literal=True, correct_ct=False)
        try:
            voxels = reading.read_scan(task.cases[item].source, task.modalities, rules).voxels
        except BadFileError:
            return digests.UNREADABLE
        # The voxels are (x, y, z, channel). A blank channel has a range, `np.ptp`, of 0.
        later = [np.ascontiguousarray(voxels[..., [n]]) for n in range(1, voxels.shape[3])]
        return json.dumps([perceptual_hashes.digest_values(one) for one in later if np.ptp(one)])

    place = task.cases[0].image.parent
    texts = digests.compute_cached("hashing channels", place, contents, digest_case, _READERS)
    return [[] if text == digests.UNREADABLE else json.loads(text) for text in texts]


def find_copies(cases: Sequence[Case], contents: Sequence[str], *, only_exact: bool) -> Copies:
    """Return which cases are copies of one another, with the hashes that show it.

    With `only_exact`, only the digests of the voxels are returned, and no near copies are sought.
    """
    voxel_digests, hashes = _hash_scans(cases, contents)
    if only_exact:
        return Copies(voxel_digests, perceptual_hashes.create_blank_hashes(len(cases)), [], [])

    def compare(_: int) -> str:
        """Return the pairs of near copies and the mere look-alikes as JSON, for the cache."""
        # Of scans with equal voxels, only one takes part. A hash of zeros matches nothing.
        representatives = {digest: item for item, digest in enumerate(voxel_digests)}
        is_representative = np.isin(np.arange(len(cases)), list(representatives.values()))
        is_copy = _compare_candidates(cases, np.where(is_representative[:, None], hashes, 0))
        near_pairs = [pair for pair in is_copy if is_copy[pair]]
        look_alikes = {item for pair in is_copy if not is_copy[pair] for item in pair}
        return json.dumps([near_pairs, sorted(look_alikes)])

    # The whole comparison is one entry of the cache, under a key made from all cases.
    key = digests.hash_text(*contents)
    (text,) = digests.compute_cached("comparing scans", cases[0].image.parent, [key], compare)
    return Copies(voxel_digests, hashes, *json.loads(text))
