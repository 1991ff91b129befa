"""What an export needs installed, and the versions that the exporting site ran it with."""

import logging
from collections import defaultdict
from collections.abc import Collection, Iterator
from importlib.metadata import PackageNotFoundError, requires, version

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import Version

logger = logging.getLogger(__name__)

_CHOSEN_BY_TORCH = ("cuda-", "nvidia-", "triton")
"""Each of its builds pins these itself, and the container may get another build than the exporter has."""


def requirements(extras: Collection[str]) -> list[Requirement]:
    """cspca's own, with those of these extras."""
    needed = []
    for requirement in _needs("cspca", extras):
        if requirement.name == "cspca":  # An extra that takes in others.
            needed += requirements(requirement.extras)
        else:
            if "extra ==" in str(requirement.marker):
                requirement.marker = None
            needed.append(requirement)
    return list({str(requirement): requirement for requirement in needed}.values())


def pins(needed: list[Requirement]) -> list[str]:
    """The installed version of each, and of all that they need, as pip's constraints."""
    allowed: dict[str, SpecifierSet] = defaultdict(SpecifierSet)
    installed, pending, visited = {}, list(needed), set()
    while pending:
        requirement = pending.pop()
        name = canonicalize_name(requirement.name)
        if name.startswith(_CHOSEN_BY_TORCH):
            continue
        allowed[name] &= requirement.specifier
        if (key := (name, frozenset(requirement.extras))) not in visited:
            visited.add(key)
            try:
                # Without a local part such as +cpu, one pin serves every build of torch.
                installed[name] = Version(version(name)).public
            except PackageNotFoundError:
                continue
            pending += _needs(name, requirement.extras)
    pinned = {name: found for name, found in installed.items() if allowed[name].contains(found, True)}
    if loose := sorted(allowed.keys() - pinned.keys()):
        logger.warning("Not pinned, as no fitting version is installed here: %s.", ", ".join(loose))
    return [f"{name}=={pinned[name]}" for name in sorted(pinned)]


def _needs(package: str, extras: Collection[str]) -> Iterator[Requirement]:
    for requirement in map(Requirement, requires(package) or ()):
        marker = requirement.marker
        if marker is None or any(marker.evaluate({"extra": extra}) for extra in ("", *extras)):
            yield requirement
