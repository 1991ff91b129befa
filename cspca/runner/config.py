"""The config that is being run. MONAI tells its parts neither where it lies nor what was overridden."""

import inspect
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from monai.bundle import ConfigParser, ConfigWorkflow
from monai.transforms import Compose


@dataclass(frozen=True)
class RunningConfig:
    """A workflow's parser, through which a part can read and override the rest."""

    parser: ConfigParser
    folder: Path | None = None
    """Where its files lie. Under a bare `ConfigParser` that is unknown, and the config is empty."""

    @classmethod
    def find(cls) -> Self:
        """That of the innermost workflow among the callers. A part asks once, when it is built."""
        frame = inspect.currentframe()
        while frame is not None:
            if isinstance(workflow := frame.f_locals.get("self"), ConfigWorkflow):
                return cls(workflow.parser, workflow.config_root_path)
            frame = frame.f_back
        return cls(ConfigParser())

    @property
    def content(self) -> dict[str, Any]:
        """With its overrides."""
        return dict(self.parser.get())

    def override(self, settings: dict[str, Any]) -> None:
        if settings:
            self.parser.update(settings)
            self.parser.parse(reset=True)

    def built(self, name: str) -> Any:
        """What has been made of the id `name`, if anything. Asking builds nothing."""
        return self.parser.ref_resolver.resolved_content.get(name)

    def transforms(self, dataset: str, kind: type) -> Iterator[Any]:
        """Those of one `kind` that the dataset with this id applies, however deeply they are nested."""
        pending = [getattr(self.built(dataset), "transform", None)]
        while pending:
            if isinstance(transform := pending.pop(0), Compose):
                pending[:0] = transform.transforms
            elif isinstance(transform, kind):
                yield transform

    def stored_files(self) -> Iterator[dict[str, Any]]:
        """The content of each file in the folder that may be part of it, without any override."""
        for file in sorted(self.folder.glob("*.json")) if self.folder else ():
            with suppress(ValueError, OSError):  # A draft beside the config is no reason to stop.
                stored = ConfigParser.load_config_file(file)
                if isinstance(stored, dict) and stored.keys() <= self.content.keys():
                    yield stored

    @property
    def starts_from_a_file(self) -> bool:
        """Whether an own network was given weights, which have seen patients that nothing here knows of."""
        definition = self.content.get("backbone_def")
        return isinstance(definition, dict) and definition.get("weights") is not None
