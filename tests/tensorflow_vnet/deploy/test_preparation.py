"""Preparing a scan in slabs and bands gives what the plain formulas give for the whole scan."""

import numpy as np
import pytest

from tensorflow_vnet.config import Config
from tensorflow_vnet.imaging import normalisation, resampling


def normalise(values, scheme):
    values = values.clip(-100, 200) if scheme.startswith("ct") else values
    values = np.where(np.isfinite(values), values, values[np.isfinite(values)].mean())
    if scheme.startswith("ct"):
        standardised = (values - 40) / 50
        return np.arcsinh(standardised) if scheme == "ct_asinh" else standardised
    is_used = (values != 0) | (scheme == "zscore")
    return is_used * (values - values[is_used].mean()) / values[is_used].std()


def lanczos_matrix(old, new):
    centres = (np.arange(new) + 0.5) * old / new - 0.5
    distances = np.abs(centres[:, None] - np.arange(old)) / max(1, old / new)
    weights = np.sinc(distances) * np.sinc(distances / 3) * (distances < 3)
    return weights / weights.sum(1, keepdims=True)


@pytest.mark.parametrize("scheme", ["ct", "ct_asinh", "zscore", "nonzero"])
def test_a_scan_is_prepared_as_the_manifest_says_in_any_memory_order(scheme, monkeypatch):
    monkeypatch.setattr(normalisation, "_SLAB_VOXELS", 4 * 100 * 30)
    values = np.random.default_rng(0).normal(50, 80, (100, 30, 22)).astype(np.float32)
    values[:20] = 0
    values[50, 5, 3] = np.nan
    values[60, 7, 20] = np.inf
    config = Config(
        spacing=(1, 1, 1), normalization=(scheme,), ct_window=(-100, 200), ct_statistics=(40, 50)
    )
    spacing = (0.7, 1.5, 2)
    prepared = resampling.prepare_scan(config, values[..., None], spacing)

    matrices = map(lanczos_matrix, values.shape, (70, 45, 44))
    normalised = normalise(values.astype(np.float64), scheme)
    expected = np.einsum("ax,by,cz,xyz->abc", *matrices, normalised, optimize=True)
    np.testing.assert_allclose(prepared[..., 0], expected, atol=1e-5)
    as_in_a_file = np.asfortranarray(values[..., None])
    np.testing.assert_array_equal(resampling.prepare_scan(config, as_in_a_file, spacing), prepared)
