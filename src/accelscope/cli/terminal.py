"""Keeps text from files and drivers from acting on the terminal."""


def printable(text: str, encoding: str = "utf-8") -> str:
    """The text on one line, with control characters and what the encoding lacks spelled out."""
    line = "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
    return line.encode(encoding, "backslashreplace").decode(encoding)
