"""The ranges from which a site's scanner settings are drawn, anew for every study."""

from dataclasses import dataclass

Range = tuple[float, float]


@dataclass(frozen=True)
class Site:
    """A kind of hospital, as a range for each setting of its scanners."""

    field_of_view_mm: Range = (100, 190)
    matrix: Range = (176, 288)
    """T2W pixels across the field of view."""
    slice_mm: Range = (2.8, 4.4)
    t2w_noise: Range = (0.01, 0.08)
    """As a share of fat's signal."""
    shading: Range = (0.03, 0.25)
    """The spread of the log of the coils' sensitivity."""
    endorectal_share: float = 0.05
    endorectal_gain: Range = (0.5, 1.5)
    diffusion_mm: Range = (1.3, 2.6)
    b_value: Range = (800, 2000)
    computed_share: float = 0.5
    """How often the high-b image is computed from lower b-values."""
    diffusion_snr: Range = (18, 70)
    """Of the transition zone at b=0."""
    adc_factor: Range = (0.85, 1.12)
    """ADC depends on the b-values fitted and on the gradients."""
    unsuppressed_fat: Range = (0.005, 0.08)
    distortion_mm: Range = (0, 3)
    """Beside gas in the rectum."""
    movement_mm: Range = (0, 2)


SITES = {
    "a": Site(),
    "b": Site(b_value=(600, 750), computed_share=0, adc_factor=(1.15, 1.25), t2w_noise=(0.08, 0.12)),
    "c": Site(
        slice_mm=(4.5, 5),
        shading=(0.25, 0.4),
        endorectal_share=0.6,
        endorectal_gain=(2, 6),
        diffusion_mm=(2.6, 3),
        b_value=(2000, 2400),
        adc_factor=(0.75, 0.85),
        unsuppressed_fat=(0.08, 0.2),
        movement_mm=(2, 2.6),
    ),
}
"""Site a spans common practice. Each setting that b or c states lies outside a's range."""
