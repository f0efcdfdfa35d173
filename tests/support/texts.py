"""Hypothesis strategies for text that parsers must survive."""

from hypothesis import strategies as st

# Not st.text(), which takes seconds to index Unicode on a fresh checkout.
ANY_TEXT = st.lists(st.integers(0, 127) | st.integers(0, 0x10FFFF)).map(
    lambda points: "".join(map(chr, points))
)
# What digits, cases, spaces and quotes can look like, and what is a sign in some syntax.
_SLIPS = [
    *"\0\t\n\r \x1c\x85\xa0\u2028\ud800²٣İ\u017fß'\"\\%#=@$*?/,-.:{}0179LWTPe",
    *("", "00", "99", "-1", "1e9", "9" * 40, "9" * 5000, "${", "true"),
]


@st.composite
def nearly(draw, samples):
    """One of these valid texts after a few slips, each of which puts in, replaces or repeats."""
    text = draw(st.sampled_from(samples))
    for _ in range(draw(st.integers(1, 3))):
        start = draw(st.integers(0, len(text)))
        end = start + draw(st.sampled_from([0, 1, 1, 2, 5]))
        # Long repeats would expose a pattern that backtracks without bound.
        repeats = st.sampled_from([2, 40, 2000]).map(text[start:end][:5].__mul__)
        text = text[:start] + draw(st.sampled_from(_SLIPS) | repeats) + text[end:]
    return text
