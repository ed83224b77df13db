"""A Hypothesis strategy that corrupts file contents."""

from hypothesis import strategies as st

_INSERTED_FRAGMENTS = [
    *(bytes([byte]) for byte in b"\n\r\t \"':,;#[]{}&*!|>-.?%\\0e\0\xff"),
    *(b"", b"nan", b"qid:", b"null", b"1e999", b"9" * 30, b"1/2/2024", b"*m", b"\xc2\xb2", b"\xd9\xa3"),
]


@st.composite
def corrupt_bytes(draw, content):
    """Draw a copy of the bytes `content` with one to four ranges deleted, replaced or inserted."""
    for _ in range(draw(st.integers(1, 4))):
        start = draw(st.sampled_from(range(len(content) + 1)))
        removed_count = draw(st.sampled_from([0, 0, 1, 1, 2, 7, 30]))
        content = (
            content[:start] + draw(st.sampled_from(_INSERTED_FRAGMENTS)) + content[start + removed_count :]
        )
    return content
