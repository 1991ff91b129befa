"""One man's tissues, drawn from wide ranges: only their rough order of brightness is guaranteed."""

import numpy as np

from cspca.simulator.canvas import Tissue
from cspca.simulator.noise import log_uniform

AIR = Tissue(0, 1.3)
CORTEX = Tissue(0.05, 1.1)


class Tissues:
    """A `Tissue` for each part of the pelvis."""

    def __init__(self, rng: np.random.Generator) -> None:
        self._rng = rng
        draw = rng.uniform
        # A few protocols suppress fat on T2W too.
        fat = draw(0.15, 0.5) if rng.random() < 0.06 else draw(0.7, 1.15)
        muscle = draw(0.06, 0.24)
        self.fat = Tissue(fat, 1.4, 1, 0.04, 0.04, -draw(0, 0.25) * fat, -draw(0.1, 0.7) * fat)
        self.muscle = Tissue(muscle, draw(1.1, 1.5), 0, 0.12, 0.1, draw(0, 0.06), draw(0, 0.15))
        self.streaked_muscle = self.muscle._replace(strands=draw(0.05, 0.45) * fat)
        self.levator = self.muscle._replace(t2w=muscle * draw(1, 1.5), strands=draw(0, 0.15))
        self.marrow = Tissue(fat * draw(0.35, 0.95), 0.7, draw(0.7, 1), draw(0.05, 0.14), draw(0.04, 0.16))
        self.vessel = Tissue(draw(0.05, 0.6), 1.8)
        self.plexus = Tissue(
            draw(0.45, 1.0), 1.7, draw(0.3, 0.8), draw(0.1, 0.3), 0.15, -draw(0.15, 0.6), draw(-0.5, 0.5)
        )
        self.erectile = Tissue(draw(0.3, 1.0), 1.6, 0, 0.12, 0.1)
        self.urine = Tissue(log_uniform(rng, 0.65, 1.9), 2.9, 0, 0.02, draw(0.01, 0.07))
        self.bladder_wall = Tissue(muscle + draw(0, 0.17), draw(1.3, 1.8), 0, draw(0.1, 0.3), 0.12)
        self.bowel_wall = Tissue(muscle + draw(0, 0.2), draw(1.0, 1.4), 0, 0.15, 0.15, draw(0, 0.12))
        self.mucosa = Tissue(draw(0.22, 0.55), draw(0.8, 1.3), 0, 0.18, 0.2, -draw(0, 0.2))
        vesicle = draw(0.35, 1.2)
        self.vesicle = Tissue(vesicle, 1.2 + 0.8 * vesicle, 0, 0.12, 0.15, -draw(0.3, 0.75) * vesicle)
        self.stroma = Tissue(muscle + draw(0.02, 0.14), draw(0.95, 1.4), 0, 0.15, 0.15)

        inner = draw(0.28, 0.62)
        peripheral = inner * draw(0.9, 1.4) if rng.random() < 0.3 else draw(max(0.55, 1.2 * inner), 1.2)
        self.peripheral = Tissue(
            peripheral,
            rng.normal(1.1 + 0.8 * peripheral, 0.1),
            grain=draw(0.05, 0.16),
            patches=draw(0.05, 0.24),
            strands=-draw(0, 0.35) * peripheral,
        )
        self.transition = Tissue(
            inner,
            rng.normal(1.05 + 0.65 * inner, 0.08),
            grain=draw(0.08, 0.26),
            patches=draw(0.06, 0.22),
            strands=-draw(0, 0.3) * inner,
            dots=draw(0, 0.5),
        )
        self.capsule = Tissue(min(peripheral, inner) * draw(0.35, 1.1), 1.3, grain=0.2, patches=0.3)

    def nodule(self) -> Tissue:
        """Benign hyperplasia, from dark and stromal to bright and glandular."""
        change = float(np.exp(self._rng.normal(0.05, 0.25)))
        usual = self.transition
        return usual._replace(t2w=usual.t2w * change, adc=usual.adc * change**0.45)

    def bowel_content(self) -> Tissue:
        stool = Tissue(self._rng.uniform(0.04, 0.3), 1.0, 0, 0.4, 0.4, dots=self._rng.uniform(0, 0.6))
        choices = [AIR, stool, self.mucosa, self.urine]
        return choices[self._rng.choice(4, p=[0.22, 0.33, 0.4, 0.05])]

    def dense(self, adc: float, grade: int = 0) -> Tissue:
        """Cellular tissue, whether cancer or its mimic: dark on T2W and slow to diffuse."""
        t2w = min(self.transition.t2w * self._rng.uniform(0.65, 1.05), self._rng.uniform(0.33, 0.48))
        return Tissue(t2w, adc, grain=0.08, patches=0.1, water=self._rng.uniform(0.95, 1.35), grade=grade)
