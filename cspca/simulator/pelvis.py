"""Everything around the gland: walls, floor, bones and the neighbouring organs."""

from typing import Any

import numpy as np

from cspca.simulator.canvas import HEAD, SHAPE, Shape, Tissue, along, dome
from cspca.simulator.prostate import Prostate
from cspca.simulator.tissues import AIR, CORTEX


class Pelvis:
    """With `coil`, a balloon in the rectum holds the receiver."""

    def __init__(self, prostate: Prostate, coil: bool) -> None:
        self.prostate, self.canvas, self.tissues = prostate, prostate.canvas, prostate.tissues
        self.draw = draw = self.canvas.rng.uniform
        self.apex, self.base = -prostate.height, prostate.height
        self.front = -prostate.depth - draw(2, 16)
        """The back of the pubic bones."""
        self.pubis_height = self.apex + draw(-8, 22)
        self.side = max(draw(29, 42), prostate.width + draw(0, 5))
        """The inner face of the side walls."""
        self.coil = coil
        full = draw(19, 25) if coil else draw(8, 15) if draw() < 0.6 else draw(13, 26)
        self.rectum_radius = along(
            (self.apex - 12, draw(8, 12)),
            (self.apex + draw(5, 18), full),
            (self.base, full * (1 if coil else draw(0.8, 1.3))),
            (self.base + 25, draw(9, 25)),
        )
        dent = draw(0.5, 4) + 3 * coil
        wall = along(
            (self.apex - 15, prostate.apex_back + draw(4, 11)),
            (self.apex, prostate.apex_back + 0.5 * prostate.depth + draw(-2, 3)),
            (0.5 * self.apex, prostate.depth - dent),
            (0.2 * self.base, prostate.depth - dent + draw(0, 3)),
            (self.base, prostate.depth + draw(-3, 12)),
            (self.base + 25, prostate.depth + draw(8, 28)),
        )
        self.rectum_back = wall + self.rectum_radius

    def paint(self) -> np.ndarray:
        """Returns the room that the bladder and rectum leave for the gland."""
        self._body()
        self._side_walls()
        self._floor()
        self._pubis()
        self._bowel()
        self._plexus()
        self._seminal_vesicles()
        return ~self.canvas.mask(self._bladder(), self._rectum())

    def _pair(self, tissue: Tissue, centre: tuple[float, ...], radii: tuple[float, ...], **form: Any) -> None:
        """Two ellipsoids about where a textbook puts them. Marrow gets its dark cortex."""
        place, size = centre + self.draw(-3, 3, 3), radii * self.draw(0.82, 1.2, 3)
        if tissue is self.tissues.marrow:
            self.canvas.paint(
                self.canvas.blob(place, size + self.draw(0.3, 2.2), **form), CORTEX, paired=True
            )
        self.canvas.paint(self.canvas.blob(place, size, **form), tissue, paired=True)

    def _body(self) -> None:
        canvas, tissues, draw, side = self.canvas, self.tissues, self.draw, self.side
        canvas.paint(Shape((slice(None),) * 3, np.ones(SHAPE, dtype=bool)), tissues.fat)
        canvas.paint(canvas.tube(-150, 0, draw(30, 68), 300, rough=0), AIR)
        canvas.paint(canvas.tube(150, 0, draw(30, 62), 300, rough=0), AIR)
        self._pair(tissues.streaked_muscle, (0, draw(72, 92), 70), (90, 22, 55), slant=-0.5)  # Gluteus.
        self._pair(tissues.muscle, (55, self.front - draw(28, 45), 17), (45, 7, 17))  # Rectus.
        self._pair(tissues.muscle, (20, -45, side + 52), (90, 17, 17))  # Iliopsoas.
        self._pair(tissues.streaked_muscle, (self.apex - 25, 22, side + 48), (28, 22, 30))
        adductors = (self.pubis_height - 22, self.front - 8, side + 14)
        self._pair(tissues.streaked_muscle, adductors, (38, 32, 36), slant=0.5, power=2.5)
        for offset in (18, 29):
            self._pair(tissues.vessel, (10, self.front - 22, side + offset), (90, 5, 5))

    def _side_walls(self) -> None:
        canvas, tissues, draw, side = self.canvas, self.tissues, self.draw, self.side
        hip = self.pubis_height + draw(22, 40)
        self._pair(tissues.muscle, (hip - 28, 2, side + 34), (24, 26, 22), power=2.5)
        self._pair(tissues.marrow, (hip, 5, side + 24), (30, 42, 17), power=3, rough=0.08)
        self._pair(tissues.marrow, (hip - 40, 36, side + 22), (38, 22, 15), slant=0.4, lean=(0, 0.15))
        self._pair(tissues.marrow, (hip, 0, side + 42), (22, 22, 22), rough=0.01)
        # The obturator muscles, which close in on each other at the front and towards the feet.
        thickness = draw(7, 13) * dome(hip - 24, draw(42, 58), 2.5)
        inner = along((self.apex - 14, side - draw(2, 12)), (0, side), (hip, side + draw(2, 10)))
        slant = along((self.apex - 10, draw(0.35, 0.7)), (0.3 * self.base, draw(0, 0.25)), (hip, 0))
        obturator = canvas.tube(draw(2, 12), inner + thickness, draw(36, 48), thickness, slant=slant)
        canvas.paint(obturator, tissues.muscle, paired=True)

    def _floor(self) -> None:
        """The levator's funnel, which grips the apex, and what lies below it."""
        canvas, tissues, draw, prostate = self.canvas, self.tissues, self.draw, self.prostate
        top, gap = draw(-0.2, 0.6) * self.base, draw(-2, 4)
        inner = along(
            (self.apex - 9, draw(3, 8)),
            (self.apex, 0.42 * prostate.width + gap),
            (0.5 * self.apex, 0.82 * prostate.width + gap),
            (top + 0.3 * self.base, prostate.width + gap + draw(2, 10)),
        )
        thickness = along((self.apex - 8, draw(7, 12)), (0.5 * self.apex, draw(3, 8)), (top, 2), (top + 5, 0))
        rear = self.rectum_back + self.rectum_radius + along((self.apex, 0), (top, draw(2, 15)))
        front = self.front - 12
        middle, half = (rear + front) / 2, (rear - front) / 2
        present = (thickness > 0) & (self.apex - draw(25, 40) < HEAD)
        form: dict[str, Any] = {"flare": draw(-0.35, 0.05), "power": draw(2, 3)}
        sling = canvas.tube(middle, 0, half + thickness, (inner + thickness) * present, **form)
        canvas.paint(sling, tissues.levator)
        held = canvas.tube(middle - 4, 0, half + 4, inner * present * (self.apex - draw(0, 8) < HEAD), **form)
        canvas.paint(held, tissues.fat if draw() < 0.6 else tissues.plexus)

        bulb = self.apex - draw(20, 30)
        self._pair(tissues.erectile, (bulb - 2, -18, 16), (9, 24, 6), slant=0.5)
        shape = canvas.blob((bulb, draw(-12, 0), 0), draw((8, 14, 7), (13, 24, 13)))
        canvas.paint(shape, tissues.erectile)
        sphincter = draw(4, 8) * (np.abs(HEAD - self.apex + 6) < 9)
        for share, tissue in (
            (1.3, tissues.mucosa),
            (1, tissues.stroma),
            (draw(0.3, 0.65), tissues.erectile),
        ):
            canvas.paint(
                canvas.tube(0.7 * prostate.apex_back, 0, share * sphincter, share * sphincter), tissue
            )

    def _pubis(self) -> None:
        tissues, height, front = self.tissues, self.pubis_height, self.front
        self._pair(tissues.marrow, (height + 12, front - 3, 40), (11, 11, 22), slant=0.9)
        self._pair(tissues.marrow, (height - 30, front + 24, 28), (15, 30, 6), slant=0.75, lean=(-0.8, -0.4))
        self._pair(tissues.marrow, (height, front - 11, 13), (24, 12, 15), slant=0.4, lean=(-0.4, 0), power=3)
        symphysis = self.canvas.blob((height, front - 11, 0), (24, 13, self.draw(1.5, 3.5)), lean=(-0.4, 0))
        self.canvas.paint(symphysis, CORTEX)

    def _bowel(self) -> None:
        canvas, draw = self.canvas, self.draw
        for _ in range(canvas.rng.poisson(3)):
            centre, radii = draw((self.base + 18, -50, -45), (75, 55, 45)), draw((9, 8, 8), (18, 24, 24))
            slant = draw(-0.7, 0.7)
            canvas.paint(canvas.blob(centre, radii, slant=slant, rough=0.12), self.tissues.bowel_wall)
            canvas.paint(
                canvas.blob(centre, radii - 3, slant=slant, rough=0.12), self.tissues.bowel_content()
            )

    def _plexus(self) -> None:
        """Veins and nerves, which can be as bright as the peripheral zone beside them."""
        canvas, tissues, draw, prostate = self.canvas, self.tissues, self.draw, self.prostate
        if draw() < 0.4:
            canvas.paint(prostate.outline(draw(2, 6)), tissues.plexus)
        bundle = prostate.radii * (draw(0.4, 0.9), draw(0.1, 0.6), 0.95)
        radii = (prostate.height * draw(0.7, 1.2), draw(8, 24), draw(4, 12))
        canvas.paint(canvas.blob(bundle, radii, lean=(0, 0.25), rough=0.2), tissues.plexus, paired=True)
        dorsal = canvas.blob((0.6 * self.apex, -0.85 * prostate.depth, 0), draw((10, 5, 9), (20, 12, 20)))
        canvas.paint(dorsal, tissues.plexus)
        for _ in range(canvas.rng.poisson(0.8)):  # Lymph nodes, as bright as any cancer at a high b-value.
            place = draw((-10, -25, self.side - 6), (45, 45, self.side + 2)) * (
                1,
                1,
                canvas.rng.choice([-1, 1]),
            )
            canvas.paint(canvas.blob(place, draw(2, 4.5, 3)), Tissue(draw(0.4, 0.6), draw(0.7, 1)))

    def _seminal_vesicles(self) -> None:
        canvas, draw, prostate = self.canvas, self.draw, self.prostate
        radii = draw((9, 5, 11), (19, 12, 22))
        centre = (self.base + draw(-9, 6), prostate.depth * draw(0.4, 0.9), radii[2] * draw(0.7, 1))
        form: dict[str, Any] = {"slant": draw(0, 0.6), "lean": (draw(0, 0.5), draw(0, 0.6)), "rough": 0.13}
        canvas.paint(canvas.blob(centre, radii + 1, **form), self.tissues.capsule, paired=True)
        canvas.paint(canvas.blob(centre, radii, **form), self.tissues.vesicle, paired=True)

    def _bladder(self) -> Shape:
        canvas, tissues, draw, prostate = self.canvas, self.tissues, self.draw, self.prostate
        filling = draw()
        radii = (np.array([14, 16, 24]) + filling * np.array([28, 26, 16])) * draw(0.85, 1.15, 3)
        wall = draw(2.5, 6) + (1.3 - filling) * draw(0, 3) ** 2
        floor = self.base * draw(0.5, 1.1)
        centre = np.array(
            [floor + radii[0], draw(-0.25, 0.5) * prostate.depth - radii[1] * draw(0.65, 1.05), 0]
        )
        form: dict[str, Any] = {"lean": (draw(-0.1, 0.45), 0), "power": draw(2, 3)}
        canvas.paint(canvas.blob(centre, radii + wall, **form), tissues.bladder_wall)
        neck = canvas.blob((self.base, -0.45 * prostate.depth, 0), draw((6, 8, 9), (15, 20, 26)), rough=0.1)
        canvas.paint(neck, tissues.bladder_wall)
        canvas.paint(canvas.blob(centre, radii, rough=draw(0.01, 0.08), **form), tissues.urine)
        if prostate.enlargement > 0.45 and draw() < 0.7:  # The wall is draped over a large gland.
            bladder = canvas.mask(canvas.blob(centre, radii + wall, **form))
            canvas.paint(prostate.outline(wall * draw(0.4, 1)), tissues.bladder_wall, within=bladder)
            return canvas.blob(np.add(centre, (12, 0, 0)), radii, **form)
        return canvas.blob(centre, radii + wall * draw(0.4, 1), **form)

    def _rectum(self) -> Shape:
        canvas, tissues, draw = self.canvas, self.tissues, self.draw
        left = along((0, draw(-2, 2)), (self.base + 25, draw(-16, 16)))
        depth = self.rectum_radius
        width = depth * (1 if self.coil else draw(0.85, 1.35))
        outer = canvas.tube(self.rectum_back, left, depth, width)
        canvas.paint(outer, tissues.bowel_wall)
        wall = draw(2, 4.5)
        canvas.paint(
            canvas.tube(self.rectum_back, left, depth - wall, width - wall, rough=0.1), tissues.mucosa
        )
        wall += draw(0, 3)
        above_canal = self.apex - draw(-8, 8) < HEAD
        lumen = canvas.tube(self.rectum_back, left, (depth - wall) * above_canal, width - wall, rough=0.1)
        canvas.paint(lumen, AIR if self.coil else tissues.bowel_content())
        return outer
