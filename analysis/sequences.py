"""Which of a study's sequences its scanner did not supply."""

from analysis.prepared import SEQUENCES, PreparedStudy


def sequence_marks(study: PreparedStudy) -> dict[str, list[str]]:
    """Under the names that every output gives them."""
    computed = [
        name for name in SEQUENCES if any(note.startswith(f"{name}: computed") for note in study.notes)
    ]
    return {
        "missing_sequences": [name for name in SEQUENCES if name not in study.signal],
        "computed_sequences": computed,
    }
