"""Where each maker states the b-value and direction, if not in the standard's attributes.

From the makers' notes in dcm2niix (github.com/rordenlab/dcm2niix) and pydicom's private dictionary.
"""

import math
import re
import struct
from dataclasses import dataclass
from typing import Any

from pydicom import Dataset
from pydicom.multival import MultiValue


@dataclass(frozen=True)
class _Private:
    group: int
    creator: str
    offsets: tuple[int, ...]
    binary: str = ""
    """The `struct` code of its numbers, or "" for text. Archives keep the bytes but drop their type."""
    any_creator: bool = False
    """For a maker whose notes give the element's tag but not its creator."""


@dataclass(frozen=True)
class _Vendor:
    manufacturer: str
    """A pattern. It decides only where the private creator has been dropped."""
    b_value: _Private | None = None
    direction: _Private | None = None
    b_value_bias: float = math.inf
    text: tuple[str, str] | None = None
    """An attribute, and a pattern in it with the groups `b` and, if it has one, `direction`."""


_VENDORS = (
    _Vendor(
        "siemens",
        b_value=_Private(0x0019, "SIEMENS MR HEADER", (0x0C,)),
        direction=_Private(0x0019, "SIEMENS MR HEADER", (0x0E,), "d"),
        text=("SequenceName", r"_b(?P<b>\d+)(t|#\d+)?$"),
    ),
    _Vendor(
        r"\bge\b|general electric",
        b_value=_Private(0x0043, "GEMS_PARM_01", (0x39,)),
        direction=_Private(0x0019, "GEMS_ACQU_01", (0xBB, 0xBC, 0xBD)),
        b_value_bias=10**9,
    ),
    _Vendor(
        "philips",
        b_value=_Private(0x2001, "Philips Imaging DD 001", (0x03,), "f"),
        direction=_Private(0x2005, "Philips MR Imaging DD 001", (0xB0, 0xB1, 0xB2), "f"),
    ),
    _Vendor(
        "uih|united imaging",
        b_value=_Private(0x0065, "Image Private Header", (0x09,), "d", any_creator=True),
        direction=_Private(0x0065, "Image Private Header", (0x37,), "d", any_creator=True),
    ),
    _Vendor("hitachi|fujifilm", b_value=_Private(0x0029, "MMCPrivate", (0x30,), "d")),
    _Vendor(
        "canon|toshiba",
        text=("ImageComments", r"\bb=(?P<b>\d+)(\((?P<direction>-?[\d.]+(, ?-?[\d.]+){2})\))?"),
    ),
)
_BLOCKS = range(0x10, 0x20)


def stated_b_value(header: Dataset) -> float | None:
    """The b-value from a maker's private attributes, else from its text, else `None`."""
    for vendor in _VENDORS:
        if (numbers := _numbers(header, vendor, vendor.b_value)) and numbers[0] >= 0:
            return numbers[0] % vendor.b_value_bias
    return next((float(found["b"]) for found in _texts(header)), None)


def stated_gradient(header: Dataset) -> list[float]:
    """Three numbers in the maker's own axes, which serve only to tell directions apart; or none."""
    for vendor in _VENDORS:
        if len(numbers := _numbers(header, vendor, vendor.direction)) == 3:
            return numbers
    stated = next((found["direction"] for found in _texts(header) if found.get("direction")), "")
    return [float(part) for part in stated.split(",") if part]


def values_of(value: Any) -> list[Any]:
    """A list in any case, since pydicom gives a single value bare."""
    return list(value) if isinstance(value, MultiValue | list) else [value]


def _texts(header: Dataset) -> list[dict[str, str]]:
    places = (vendor.text for vendor in _VENDORS if vendor.text)
    matches = (re.search(pattern, str(header.get(keyword, ""))) for keyword, pattern in places)
    return [match.groupdict() for match in matches if match]


def _numbers(header: Dataset, vendor: _Vendor, private: _Private | None) -> list[float]:
    if private is None or (block := _block(header, vendor, private)) is None:
        return []
    numbers: list[Any] = []
    try:
        for offset in private.offsets:
            value = header[private.group, block << 8 | offset].value
            if not isinstance(value, bytes):
                numbers += values_of(value)
            elif private.binary:
                numbers += [number for (number,) in struct.iter_unpack(f"<{private.binary}", value)]
            else:
                numbers += value.strip(b"\0").split(b"\\")
        return [number for number in map(float, numbers) if math.isfinite(number)]
    except (KeyError, TypeError, ValueError, struct.error):
        return []


def _block(header: Dataset, vendor: _Vendor, private: _Private) -> int | None:
    """The block that holds the element: its creator's, or else the first if the file is this maker's."""
    tags = header.keys()
    for block in _BLOCKS:
        if (private.group << 16 | block << 8 | private.offsets[0]) not in tags:
            continue
        creator = getattr(header.get((private.group, block)), "value", "") or ""
        creator = creator.decode(errors="replace") if isinstance(creator, bytes) else str(creator)
        if creator.strip("\0 ").lower() == private.creator.lower():
            return block
        maker = str(header.get("Manufacturer") or "")
        is_makers = re.search(vendor.manufacturer, maker, re.IGNORECASE) or not (maker or creator)
        if block == _BLOCKS[0] and is_makers and (not creator or private.any_creator):
            return block
    return None
