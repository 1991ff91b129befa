"""Messages as the viewer shows them."""


def shareable(message: str) -> str:
    """Printed pages get passed around, and paths often hold patients' names."""
    from analysis.report.privacy import without_paths  # Its package is slow to import.

    return without_paths(message)
