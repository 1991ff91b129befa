"""The gland: its outline, zones and benign parts."""

import numpy as np

from cspca.simulator.canvas import HEAD, INNER_GLAND, PERIPHERAL_ZONE, Canvas, Shape, dome
from cspca.simulator.tissues import CORTEX, Tissues

_MEDIAN_ML = 50
_ML = (15, 210)
_BOX_FILL = 0.65


class Prostate:
    """`height`, `depth` and `width` are half axes in mm."""

    def __init__(self, canvas: Canvas, tissues: Tissues) -> None:
        self.canvas, self.tissues = canvas, tissues
        rng = canvas.rng
        millilitres = np.clip(rng.lognormal(np.log(_MEDIAN_ML), 0.55), *_ML)
        self.enlargement = float(np.clip(np.log(millilitres / 22) / 2 + rng.normal(0, 0.13), 0, 1))
        """From 0 for a young man's gland to 1 where hyperplasia has squeezed the peripheral zone to a rim."""
        shape = np.exp(rng.normal(0, 0.09, 3)) * (0.97, 0.86 + 0.12 * self.enlargement, 1.19)
        shape[2] -= 0.12 * self.enlargement
        self.radii = shape * (millilitres * 1000 / 8 / _BOX_FILL / shape.prod()) ** (1 / 3)
        self.height, self.depth, self.width = self.radii
        self._taper = rng.uniform(-0.05, 0.3), rng.uniform(-0.12, 0.16)
        self._blunt, self._square = rng.uniform(1.9, 2.8), rng.uniform(2, 3)
        self._flare = rng.uniform(-0.05, 0.42) * (1 - 0.5 * self.enlargement)
        self._lean = rng.uniform(0.05, 0.5), rng.uniform(0.05, 0.55)
        self.apex_back = self._lean[0] * self.depth
        """The apex lies behind the middle, and the base before it."""

    def profile(self, grown_mm: float = 0) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each slice's centre towards the back, half depth and half width."""
        level = np.clip(HEAD / self.height, -1, 1)
        # A gland ends bluntly, on the sphincter and on the bladder.
        section = dome(0, 1.06 * self.height + grown_mm, self._blunt) * (
            np.abs(HEAD) < self.height + grown_mm
        )
        depth = (self.depth + grown_mm) * section * (1 + self._taper[1] * level)
        width = (self.width + grown_mm) * section * (1 + self._taper[0] * level)
        return np.where(level < 0, self._lean[0], -self._lean[1]) * self.depth * level**2, depth, width

    def outline(self, grown_mm: float = 0) -> Shape:
        back, depth, width = self.profile(grown_mm)
        return self.canvas.tube(back, 0, depth, width, flare=self._flare, power=self._square, rough=0.025)

    def paint(self, room: np.ndarray) -> None:
        """Paint the gland where the bladder and rectum leave it `room`, and record its zones."""
        canvas, tissues, rng = self.canvas, self.tissues, self.canvas.rng
        lobes = self._inner_gland()
        protruding = [lobe for lobe in lobes[1:] if self.enlargement > 0.45]
        gland = canvas.mask(self.outline()) & room | canvas.mask(*protruding)
        inner = gland & canvas.mask(*lobes)
        capsule = self.outline(rng.uniform(0.5, 1.6))
        canvas.paint(capsule, tissues.capsule, within=room)
        whole = canvas.blob((0, 0, 0), 1.55 * self.radii, power=4)
        canvas.paint(whole, tissues.peripheral, within=gland)
        if rng.random() < 0.8:
            for rim in self._inner_gland(rng.uniform(0.6, 2)):
                canvas.paint(rim, tissues.capsule, within=gland)
        canvas.paint(whole, tissues.transition, within=inner)
        self._nodules(inner)
        inner |= self._central_zone(gland) | self._front_stroma(gland)
        self._urethra(gland)
        # Readers draw their outlines around the capsule.
        gland |= canvas.mask(capsule) & room
        canvas.zones[gland] = PERIPHERAL_ZONE
        canvas.zones[gland & (inner | canvas.mask(*self._inner_gland(1.5)))] = INNER_GLAND

    def _inner_gland(self, grown_mm: float = 0) -> list[Shape]:
        """The transition zone, then the lobes with which it may rise into the bladder."""
        if not grown_mm:
            rng = self.canvas.rng
            share = np.clip((0.8, 0.66, 0.54) + self.enlargement * np.array([0.2, 0.26, 0.4]), 0, 1)
            radii = self.radii * share * rng.uniform(0.92, 1.08, 3)
            centre = np.array([1.05 * self.height - radii[0], radii[1] - 1.02 * self.depth, 0])
            self._lobes = [(centre, radii)]
            for side in (-1, 1) if rng.random() < 0.5 else (rng.normal(0, 0.3),):
                size = radii * rng.uniform(0.45, 0.65, 3)
                rise = radii[0] - size[0] + self.enlargement * rng.uniform(-3, 7)
                self._lobes.append((np.add(centre, (rise, 0, side * 0.35 * radii[2])), size))
        return [self.canvas.blob(centre, radii + grown_mm, power=2.3) for centre, radii in self._lobes]

    def _nodules(self, inner: np.ndarray) -> None:
        canvas, tissues, rng = self.canvas, self.tissues, self.canvas.rng
        centre, radii = self._lobes[0]
        sizes = rng.lognormal(np.log(0.24 * radii.mean()), 0.45, rng.poisson(4 + 22 * self.enlargement))
        for size in np.sort(sizes.clip(1.5, 0.6 * radii.mean()))[::-1]:
            place, shape = centre + radii * rng.uniform(-0.75, 0.75, 3), size * rng.uniform(0.8, 1.25, 3)
            if rng.random() < 0.5:
                canvas.paint(canvas.blob(place, shape + 1), tissues.capsule, within=inner)
            is_cyst = size < 6 and rng.random() < 0.08
            canvas.paint(
                canvas.blob(place, shape), tissues.urine if is_cyst else tissues.nodule(), within=inner
            )
        for _ in range(rng.poisson(0.7)):  # Calcifications.
            place = centre + radii * rng.uniform((-0.6, 0, -0.5), (0.3, 0.9, 0.5))
            canvas.paint(canvas.blob(place, rng.uniform(1.2, 3, 3), rough=0.2), CORTEX, within=inner)

    def _central_zone(self, gland: np.ndarray) -> np.ndarray:
        """A dark, symmetric cone at the back of the base."""
        rng = self.canvas.rng
        centre = self.radii * (rng.uniform(0.75, 1), 0.3, 0)
        cone = self.canvas.blob(centre, self.radii * rng.uniform((0.4, 0.45, 0.35), (0.7, 0.7, 0.8)))
        usual = self.tissues.transition
        tissue = usual._replace(t2w=usual.t2w * rng.uniform(0.65, 1.05), adc=rng.uniform(1.05, 1.45))
        self.canvas.paint(cone, tissue, within=gland)
        return self.canvas.mask(cone) & gland

    def _front_stroma(self, gland: np.ndarray) -> np.ndarray:
        rng = self.canvas.rng
        thickness = rng.uniform(4, 13) * (1 - 0.6 * self.enlargement)
        radii = (self.height * rng.uniform(0.7, 1.2), thickness, self.width * rng.uniform(0.25, 0.65))
        shield = self.canvas.blob((0.25 * self.height, -0.95 * self.depth, 0), radii, rough=0.1)
        self.canvas.paint(shield, self.tissues.stroma, within=gland)
        return self.canvas.mask(shield) & gland

    def _urethra(self, gland: np.ndarray) -> None:
        canvas, tissues, rng = self.canvas, self.tissues, self.canvas.rng
        back = self.depth * (0.12 - 0.55 * np.clip(HEAD / self.height + 0.3, 0, 2) ** 2 / 1.7)
        back += self.apex_back * np.clip(HEAD / self.height, -1, 0) ** 2 * 0.6
        near = np.abs(HEAD) < self.height + 4
        wall = near * rng.uniform(2, 6) * (1 + np.clip(np.abs(HEAD / self.height) - 0.5, 0, 1))
        canvas.paint(canvas.tube(back - 1, 0, wall, wall, rough=0.15), tissues.capsule, within=gland)
        sphincter = rng.uniform(4, 7.5) * (rng.uniform(0, 10) - self.height > HEAD) * near
        for share, tissue in ((1, tissues.stroma), (rng.uniform(0.3, 0.7), tissues.transition)):
            canvas.paint(canvas.tube(back, 0, share * sphincter, share * sphincter), tissue, within=gland)
        # One man in twenty has had the gland cored out from the bladder's side.
        resected = (rng.random() < 0.05) * rng.uniform(4, 9) * np.clip(HEAD / self.height + 0.3, 0, 1)
        lumen = near * (rng.uniform(0.8, 2.2) + resected)
        lining = tissues.urine if resected.any() else tissues.peripheral
        canvas.paint(canvas.tube(back, 0, 1.3 * lumen, lumen, rough=0.15), lining, within=gland)
