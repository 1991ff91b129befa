"""What a study may lack, which depends on the weights that will read it."""

from dataclasses import dataclass, replace
from typing import Protocol, Self

from cspca.data.manifest import Case
from cspca.data.volume import Volume


class FindsGlands(Protocol):
    """Gives a study's gland mask. Its `digest` keeps other finders' studies apart in the cache."""

    @property
    def digest(self) -> str: ...

    def __call__(self, t2w: Volume, **diffusion: Volume) -> Volume: ...


@dataclass(frozen=True)
class Gaps:
    """Which inputs may be absent. With a `gland_finder`, the gland mask may."""

    diffusion: bool = False
    """Whether HBV or ADC may be absent, as for a backbone trained with modality dropout."""
    gland_finder: FindsGlands | None = None
    diffusion_hint: str = "only a backbone trained with modality dropout can do without"

    def with_consent(self, allow_missing_sequences: bool) -> Self:
        """A threshold is set on whole studies, so a verdict on less is given only to those who ask."""
        if allow_missing_sequences or not self.diffusion:
            return self
        hint = "--allow_missing_sequences true gives a marked result, which may miss more cancers"
        return replace(self, diffusion=False, diffusion_hint=hint)

    def faults(self, case: Case) -> list[str]:
        excused = {
            "t2w": False,
            "hbv": self.diffusion,
            "adc": self.diffusion,
            "gland": bool(self.gland_finder),
        }
        faults = []
        for name, is_excused in excused.items():
            if name not in case.sources and not is_excused:
                hint = f" ({self.diffusion_hint})" if name in ("hbv", "adc") else ""
                faults.append(f"no {name} is named{hint}")
        return faults


NO_GAPS = Gaps()
