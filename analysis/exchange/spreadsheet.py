"""Escapes CSV cells that a spreadsheet would run as formulas."""


def as_text(text: str) -> str:
    """A spreadsheet runs a cell that starts like a formula. An apostrophe in front keeps it text."""
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) or text.startswith(("\t", "\r")) else text
