"""What a study may lack, which depends on the weights that will read it."""

from dataclasses import dataclass
from typing import Protocol

from cspca.data.manifest import Case
from cspca.data.volume import Volume


class FindsGlands(Protocol):
    digest: str

    def __call__(self, t2w: Volume) -> Volume: ...


@dataclass(frozen=True)
class Gaps:
    diffusion: bool = False
    """Whether HBV or ADC may be absent, as for a backbone trained with modality dropout."""
    gland_finder: FindsGlands | None = None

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
                hint = " (only a backbone trained with modality dropout can do without)" * (
                    name in ("hbv", "adc")
                )
                faults.append(f"no {name} is named{hint}")
        return faults


NO_GAPS = Gaps()
