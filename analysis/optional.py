"""Features that need one of the package's extras."""

from importlib.util import find_spec

from analysis.errors import InputError


def require_extra(extra: str, feature: str, *modules: str) -> None:
    """Refuse `feature` unless its `modules` can be imported, and say which extra has them."""
    if absent := [module for module in modules if not find_spec(module)]:
        raise InputError(f'{feature} needs {absent[0]}. Install it with: pip install "cspca[{extra}]"')
