"""Unicode normalization, and the repair of mojibake and HTML in scraped text."""

import html.entities
import re
import unicodedata

import regex

# ANSI color codes, soft hyphens, zero-width spaces, byte order marks, surrogates, and control
# characters other than whitespace.
_INVISIBLE = regex.compile(r"\x1b\[[\d;]*m|[\u00ad\u200b\ufeff\p{Cs}]|[^\P{Cc}\s]")
# ftfy is slow, so it gets only the texts that could be UTF-8 decoded as Latin-1, Windows-1252,
# Mac OS Roman or Windows-1251.
_POSSIBLE_MOJIBAKE = re.compile(
    r"[\xc2-\xf4][\x80-\xbf\u0152-\u0192\u02c6\u02dc\u2013-\u2122]|[\x80-\x9f\u221a]|\xc3 "
    r"|\u201a\xc4|[\u0420\u0421\u0432][^\0-\x7f\u0410-\u044f]"
)
_ENTITY = re.compile(r"&(?:amp;)*(#?\w+;)")
_TAG = re.compile(
    r"</?(?:a|b|blockquote|br|code|div|em|font|h[1-6]|hr|i|img|li|ol|p|pre|span|strong|su[bp]|table"
    r"|t[dhr]|u|ul)(?:\s+[\w-]+=[^<>]*)?\s*/?>",
    re.IGNORECASE,
)
_ESCAPED_LINE_BREAK = re.compile(r"(?:\\r)?\\n(?![a-z])|(?<=[.!?])\\n")
_ACCENT_AS_APOSTROPHE = re.compile(r"(?<=\w)[\xb4\u02bc](?=(?:s|t|re|ve|ll|d|m)\b)")


def remove_invisible_characters(text: str) -> str:
    # Printable text cannot match _INVISIBLE.
    return text if text.rstrip("\n").isprintable() else _INVISIBLE.sub("", text)


def normalize_unicode(text: str) -> str:
    """Apply NFKC, remove invisible characters, and convert typographic punctuation to ASCII."""
    if text.isascii() and text.rstrip("\n").isprintable():
        return text
    return (
        unicodedata.normalize("NFKC", remove_invisible_characters(text))
        .replace("\u2018", "'")
        .replace("\u2019", "'")
        .replace("\u201c", '"')
        .replace("\u201d", '"')
        .replace("\u2010", "-")
        .replace("\u2013", "-")
    )


def repair_text(text: str) -> str:
    """Decode HTML entities, mojibake and escaped line breaks, and remove HTML formatting tags."""
    if ";" in text:
        # In some news corpora, a space has replaced the ampersand.
        text = text.replace(" #39;", "'").replace(" #36;", " $").replace(" quot;", ' "')
        text = _ENTITY.sub(_decode_entity, text)
    if "<" in text:
        text = _TAG.sub(" ", text)
    if "\\n" in text:
        text = _ESCAPED_LINE_BREAK.sub("\n", text)
    if not text.isascii():
        if _POSSIBLE_MOJIBAKE.search(text):
            import ftfy  # slow to import, and most corpora do not need it

            text = ftfy.fix_encoding(text)
        if "\xb4" in text or "\u02bc" in text:
            text = _ACCENT_AS_APOSTROPHE.sub("'", text)
    return text


def _decode_entity(match: re.Match[str]) -> str:
    name = match[1]
    # `html.unescape` also decodes a prefix, such as the "&not" of "&nothing;".
    if name in html.entities.html5 or re.fullmatch(r"#\d{1,7};|#[xX][\da-fA-F]{1,6};", name):
        return html.unescape(f"&{name}")
    return f"&{name}"
