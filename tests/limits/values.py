"""Values of an exact size or depth."""

KIB, MIB = 1024, 1024 * 1024


def nested(levels):
    """Lists and objects in turn, around text that must not be taken for more of them."""
    value = '\\"[{\\'
    for level in range(levels):
        value = [value] if level % 2 else {"[": value}
    return value


def text_within(size, wrapping):
    """Text that makes JSON of this size, where `wrapping` is that JSON with an empty text."""
    room = size - len(wrapping)
    # Characters of two bytes, as the limits count bytes.
    return "é" * (room // 2) + "x" * (room % 2)
