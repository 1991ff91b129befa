"""What the words in a series' description and image type say about it."""

import re

ADC, OTHER_DIFFUSION_MAP, OTHER_MAP = "adc", "another diffusion map", "a map that is no MR image"

# The standard's terms for Image Type value 4 (PS3.3 C.8.13.1.1.1.4), and the makers' in classic files.
_MAP_TYPES = {
    OTHER_DIFFUSION_MAP: {"EADC", "EXP", "FA", "DIFFUSION_ATTNTD", "ATTNTD", "DIFFUSION_ANISO", "TENSOR"},
    ADC: {"ADC", "ADC_MAP", "ADC MAP"},
    OTHER_MAP: {"T1_MAP", "T1 MAP", "T2_MAP", "T2 MAP", "T2_STAR_MAP", "T2_STAR MAP", "P", "PHASE"},
}

LOCALISER = re.compile(r"\b(loc|locali[sz]er|scout|survey)\b")
OTHER_DIFFUSION_NAME = re.compile(
    r"(\b|dwi)(e|exp) ?adc|adc ?exp|(?<!mono )\b(exp|exponential)\b|\b(col)?fa\b(?! \d)|anisotrop"
)
ADC_NAME = re.compile(r"adc(?!oil)|app(arent)? diff")
DIFFUSION = re.compile(r"diff|dwi|trace|\bdw\b|resolve")
COMPUTED = re.compile(r"calc ?b ?val")
HIGH_B = re.compile(rf"{COMPUTED.pattern}|hbv|high ?b|\bcdwi\b")
T2W = re.compile(r"t2(?! ?(star|\*))")
T2_MAP = re.compile(r"t2.*map|map.* t2|\bt2 images\b|relaxo|multi ?echo")
FAT_SUPPRESSED = re.compile(r"(\b|t2w?|[tf]se)(fs|fat ?(sat|sup)\w*|spair|spir|stir|tirm)\b")

_B_LIST = re.compile(r"(?:\b(?:[sc]|calc|syn)?|dwi|diff)b ?(?:v|val|value)? ?(\d{1,4}(?: \d{2,4})*)(?![\dx])")
_BARE_B = re.compile(r"(?<![\dx])(\d{1,2}[05]0)b?\b(?! ?(?:ms|mm|fov))")
_B_RANGE = range(500, 5001)


def words_of(description: str) -> str:
    """In lower case, with a space for any punctuation but the star of T2*."""
    return re.sub(r"[^a-z0-9*]+", " ", description.lower())


def map_in(image_type: frozenset[str]) -> str:
    """The kind of map that the image type declares, or "" for an ordinary image."""
    return next((kind for kind, terms in _MAP_TYPES.items() if terms & image_type), "")


def named_b_values(words: str) -> list[float]:
    """As in "sB1400", "b50 400 800" or, where the words say that it is diffusion, "DWI 1400"."""
    if COMPUTED.search(words):  # Such an image is named after the b-values that it was computed from.
        return []
    lists = [[int(b) for b in listed.split()] for listed in _B_LIST.findall(words)]
    stated = [b for first, *rest in lists for b in (first, *rest) if b == first or b % 50 == 0]
    if not stated and DIFFUSION.search(words):
        stated = [b for b in map(int, _BARE_B.findall(words)) if b in _B_RANGE]
    return sorted({float(b) for b in stated if b == 0 or b >= 10})
