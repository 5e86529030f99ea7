"""The checksum at the end of a generated file, which shows that nobody has edited the file.

It is stored in the file itself, so it stays valid when the file is moved, copied or committed.
"""

import hashlib

_LABEL = "tavae-sha256:"
_DIGIT_COUNT = 16
CHECKSUM_PLACEHOLDER = _LABEL + "0" * _DIGIT_COUNT

_MARKUP_COMMENT = f"\n<!-- {CHECKSUM_PLACEHOLDER} -->\n"
_PERCENT_COMMENT = f"% {CHECKSUM_PLACEHOLDER}\n"
_COMMENT_BY_EXTENSION = {
    **dict.fromkeys(("html", "md", "svg"), _MARKUP_COMMENT),
    **dict.fromkeys(("tex", "pdf"), _PERCENT_COMMENT),
}


def append_checksum(content: bytes, extension: str) -> bytes:
    """Append the checksum to `content`, as a comment in the format of `extension`."""
    return fill_checksum(content + _COMMENT_BY_EXTENSION[extension].encode())


def fill_checksum(content: bytes) -> bytes:
    """Replace the digits of the last checksum in `content` with the hash of all other bytes."""
    head, label, tail = content.rpartition(_LABEL.encode())
    tail = tail[_DIGIT_COUNT:]
    digits = hashlib.sha256(head + tail).hexdigest()[:_DIGIT_COUNT]
    return b"".join([head, label, digits.encode(), tail])


def has_checksum(content: bytes) -> bool:
    return _LABEL.encode() in content


def has_valid_checksum(content: bytes) -> bool:
    return has_checksum(content) and fill_checksum(content) == content
