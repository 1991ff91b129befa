"""Imaging a slab: T2W, and diffusion from its physics, each on its own grid."""

from dataclasses import replace

import numpy as np
from scipy import ndimage, special

from analysis.grid import Grid
from cspca.simulator.noise import log_uniform, smooth_noise
from cspca.simulator.sites import Site
from cspca.simulator.slab import Slab

_TRANSITION_ZONE_AT_B0 = 0.55
_FAT_ADC = 0.05
_ECHO_TIME_RATIO = 0.7
"""Diffusion's echo comes earlier than T2W's, so it has less T2 contrast."""


class Scanner:
    """One examination's grids, coils and noise, drawn from a site's ranges."""

    def __init__(self, rng: np.random.Generator, site: Site, slab: Slab) -> None:
        self.rng, self.site, self.slab = rng, site, slab
        self.sensitivity = np.exp(rng.uniform(*site.shading) * self._field(70))
        if slab.coil:
            self.sensitivity *= (
                1 + rng.uniform(*site.endorectal_gain) / (1 + (slab.rectum_mm / 28) ** 3)
            ) / 2
        self.t2w_grid = self._grid(slab.grid.size[0] / rng.uniform(*site.matrix))
        self.diffusion_grid = self._grid(rng.uniform(*site.diffusion_mm))

    def t2w(self) -> np.ndarray:
        rng = self.rng
        contrast = self.slab.t2w ** rng.uniform(0.8, 1.25) * self.sensitivity
        signal = self._sampled(contrast, self.t2w_grid, rng.uniform(0.45, 0.8))
        return _integers(
            self._magnitude(signal, rng.uniform(*self.site.t2w_noise)) * log_uniform(rng, 200, 1500)
        )

    def on_t2w(self, labels: np.ndarray) -> np.ndarray:
        return self.t2w_grid.take(labels, self.slab.grid, nearest=True)

    def diffusion(self) -> tuple[np.ndarray, np.ndarray]:
        """The high-b image, and the ADC in 1e-6 mm2/s as fitted to b=0 and a middle b-value."""
        rng, site = self.rng, self.site
        high = rng.uniform(*site.b_value) / 1000
        middle = min(high, rng.uniform(0.8, 1))
        noise = _TRANSITION_ZONE_AT_B0 / log_uniform(rng, *site.diffusion_snr)
        shells = self._distorted(self._shells((0, middle, high)))
        # Higher b-values get more averages.
        at_zero, at_middle, at_high = map(self._magnitude, shells, noise * np.array([1, 0.55, 0.4]))
        adc = np.clip(np.log(at_zero / at_middle) / middle, 0, 4)
        is_computed = rng.random() < site.computed_share
        if is_computed:
            at_high = at_zero * np.exp(-high * adc)
        if is_computed or rng.random() < 0.4:
            background = at_zero < rng.uniform(0.08, 0.3) * _TRANSITION_ZONE_AT_B0 * self.sensitivity.mean()
            adc[background] = 0
            at_high[background & is_computed] = 0
        gland = _TRANSITION_ZONE_AT_B0 * np.exp(-1.3 * high)
        return _integers(at_high / gland * log_uniform(rng, 12, 200)), _integers(1000 * adc)

    def _shells(self, b_values: tuple[float, ...]) -> list[np.ndarray]:
        rng, slab = self.rng, self.slab
        signal = slab.t2w**_ECHO_TIME_RATIO * self.sensitivity
        adc = slab.adc * rng.uniform(*self.site.adc_factor)
        # Suppression fails in patches. That fat barely diffuses, and its chemical shift moves it.
        failure = log_uniform(rng, *self.site.unsuppressed_fat) * np.exp(self._field(25))
        fat = signal * slab.fat * failure * special.expit((slab.rectum_mm - 60) / 8)
        fat = np.roll(fat, round(rng.uniform(-14, 14)), axis=rng.integers(1, 3))
        water = signal * slab.water * np.exp(0.07 * self._field(7))
        water *= 1 - slab.fat * rng.uniform(0.85, 0.97)
        kurtosis = rng.uniform(0, 0.05)
        blur_mm = self.diffusion_grid.spacing[0] * rng.uniform(0.28, 0.52)
        decays = (b * adc / (1 + kurtosis * b * adc) for b in b_values)
        shells = (
            water * np.exp(-decay) + fat * np.float32(np.exp(-b * _FAT_ADC))
            for b, decay in zip(b_values, decays, strict=True)
        )
        return [self._sampled(shell, self.diffusion_grid, blur_mm) for shell in shells]

    def _distorted(self, shells: list[np.ndarray]) -> list[np.ndarray]:
        """The man has moved, and gas in the rectum shifts signal along the phase axis and piles it up."""
        rng, grid = self.rng, self.diffusion_grid
        near_rectum = self._sampled(np.exp(-((self.slab.rectum_mm[None] / 26) ** 2)), grid, 1)
        varying = smooth_noise(rng, grid.shape, grid.voxel_mm, 16)
        shift = varying * (0.4 + 2 * near_rectum * rng.uniform(*self.site.distortion_mm)) / grid.spacing[0]
        phase = int(rng.integers(1, 3))
        movement = rng.normal(size=3) * (0.5, 1, 1)
        movement *= rng.uniform(*self.site.movement_mm) / np.linalg.norm(movement) / grid.voxel_mm
        places = np.indices(grid.shape) + movement[:, None, None, None]
        places[phase] += shift
        pile_up = np.clip(1 + np.gradient(shift, axis=phase), 0.3, None)
        return [ndimage.map_coordinates(shell, places, order=1, mode="nearest") * pile_up for shell in shells]

    def _field(self, scale_mm: float) -> np.ndarray:
        return smooth_noise(self.rng, self.slab.grid.shape, self.slab.grid.voxel_mm, scale_mm)

    def _grid(self, pixel_mm: float) -> Grid:
        """The slab's slices and middle, with other pixels."""
        slab, pixel_mm = self.slab.grid, round(pixel_mm, 2)
        count = int(slab.size[0] / pixel_mm)
        first = (slab.size[0] - 1 - (count - 1) * pixel_mm) / 2
        return replace(
            slab.sub_grid((0, first, first), (slab.shape[0], count, count)),
            spacing=(pixel_mm, pixel_mm, slab.spacing[2]),
        )

    def _sampled(self, values: np.ndarray, grid: Grid, blur_mm: float) -> np.ndarray:
        """The slab's `values` through a Gaussian point spread, at the pixels of `grid`."""
        source, count = self.slab.grid.size[0], grid.size[0]
        places = (np.arange(count) - (count - 1) / 2) * grid.spacing[0] + (source - 1) / 2
        distance = (places[:, None] - np.arange(source)) / blur_mm
        weights = np.where(np.abs(distance) < 4, np.exp(-(distance**2) / 2), 0)
        weights = (weights / weights.sum(axis=1, keepdims=True)).astype(np.float32)
        return weights @ values.astype(np.float32, copy=False) @ weights.T

    def _magnitude(self, signal: np.ndarray, noise: float) -> np.ndarray:
        """A magnitude image, whose noise is Rician."""
        real, imaginary = float(noise) * self.rng.standard_normal((2, *signal.shape), dtype=np.float32)
        return np.sqrt((signal + real) ** 2 + imaginary**2 + 1e-12)


def _integers(signal: np.ndarray) -> np.ndarray:
    return signal.round().clip(0, np.iinfo(np.int16).max).astype(np.int16)
