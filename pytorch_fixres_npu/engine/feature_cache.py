"""A backbone's features in the cache, by the content of each image.

Labels and file names are no part of the key, so correcting, moving or adding images costs only the
new ones. A shard has the features of some images and never changes. A catalogue lists the shards
of one key with their images' digests. A shard that has been evicted is computed again.
"""

import hashlib
import io
import json
from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np
import torch

from common import cache
from pytorch_fixres_npu.modeling.stages import Features

_SHARD = "features"
_CATALOGUE = "feature-catalogue"
_FORMAT = 1  # raise it when the features' meaning changes
_MOST_SHARDS = 4000  # in a catalogue, which forgets the oldest


class FeatureCache:
    def __init__(self, key: Sequence[object]) -> None:
        """`key` is all that shapes the features, apart from the image."""
        self._key = (_FORMAT, *key)
        self._new_shards: dict[str, list[str]] = {}

    def _read_catalogue(self) -> dict[str, list[str]]:
        """Return the digests of each shard's images, by the shard's name."""
        return dict(json.loads(cache.read(_CATALOGUE, self._key) or "{}"))

    def read(self, digests: Sequence[str]) -> Iterator[tuple[list[int], Features]]:
        """Yield the stored features of the images with these `digests`, a shard at a time.

        They come with those images' positions in `digests`. No position comes twice.
        """
        positions_of = defaultdict[str, list[int]](list)
        for position, digest in enumerate(digests):
            positions_of[digest].append(position)
        for name, shard_digests in self._read_catalogue().items():
            if positions_of.keys().isdisjoint(shard_digests):
                continue
            content = cache.read(_SHARD, (*self._key, name))
            if content is None:
                continue
            positions = []
            rows = []
            for row, digest in enumerate(shard_digests):
                for position in positions_of.pop(digest, ()):
                    positions.append(position)
                    rows.append(row)
            # `add` has saved one array for each field, one after the other.
            stream = io.BytesIO(content)
            arrays = [np.load(stream)[rows] for _ in Features._fields]
            yield positions, Features(*map(torch.from_numpy, arrays))

    def add(self, digests: list[str], features: Features) -> None:
        """Store a shard. It can be read after `update_catalogue`."""
        name = hashlib.sha256(" ".join(digests).encode()).hexdigest()
        stream = io.BytesIO()
        for tensor in features:
            np.save(stream, tensor.numpy())
        cache.write(_SHARD, (*self._key, name), stream.getvalue())
        self._new_shards[name] = digests

    def update_catalogue(self) -> None:
        """Enter the shards that `add` has stored in the catalogue, so that they can be read."""
        if not self._new_shards:
            return
        with cache.lock_value(_CATALOGUE, self._key):
            shards = self._read_catalogue() | self._new_shards
            newest = dict(list(shards.items())[-_MOST_SHARDS:])
            cache.write(_CATALOGUE, self._key, json.dumps(newest).encode())
        self._new_shards = {}
