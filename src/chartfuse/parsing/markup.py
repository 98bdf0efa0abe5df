"""The text of a note that was saved as RTF or HTML."""

import re

import polars as pl

_RTF_START = r"{\rtf"
_BLOCK_TAGS = (
    "p,div,br,hr,h1,h2,h3,h4,h5,h6,ul,ol,li,dl,dt,dd,table,caption,tr,pre,blockquote,section,"
    "article,header,footer"
)
_INLINE_TAGS = "span,font,b,i,u,em,strong,a,sub,sup,small,td,th,html,body"
_TAG_PAIRS = "|".join(
    rf"{tag}[\s>].*</{tag}\s*>" for tag in f"{_BLOCK_TAGS},{_INLINE_TAGS}".split(",")
)
# Most unpaired tags are no evidence: <HR>, <TITLE> and <ADDRESS> are also placeholders.
_HTML_PATTERN = rf"(?is)<(?:br\s*/?>|!doctype html|html[\s>]|body>|p>|div[\s>]|{_TAG_PAIRS})"
_TAGS_WITHOUT_END = frozenset(
    "html head body meta link p div br hr img input col li dt dd tbody tr td th".split()  # noqa: SIM905
)
_TAG_START = re.compile(r"<([a-zA-Z][\w:-]*)(\s[^<>]*=[^<>]*>|\s*/>)?")
_LINE_BREAK = "\u2028"


def strip_markup(text: pl.Series) -> pl.Series:
    """Return `text` with each RTF or HTML cell replaced by its text. Other cells are unchanged."""
    indices = (
        text.str.contains(_RTF_START, literal=True) | text.str.contains(_HTML_PATTERN)
    ).arg_true()
    if indices.is_empty():
        return text
    converted = [
        convert_rtf(note) if _RTF_START in note else convert_html(note)
        for note in text.gather(indices)
    ]
    return text.clone().scatter(indices, converted)


def convert_rtf(note: str) -> str:
    """Return the text of the RTF documents in `note`, after any plain text that precedes them."""
    from striprtf.striprtf import rtf_to_text

    prefix, start, rest = note.partition(_RTF_START)
    # striprtf stops where the outermost group closes, which would drop an appended addendum.
    documents = "{" + start + rest.replace(_RTF_START, r"\par" + _RTF_START) + "}"
    text = rtf_to_text(documents, errors="replace")
    return prefix + text.encode(errors="replace").decode()  # an unpaired surrogate is not text


def convert_html(note: str) -> str:
    """Return the text of the HTML in `note`, with one line for each block or table row."""
    from selectolax.lexbor import LexborHTMLParser

    tree = LexborHTMLParser(_escape_placeholders(note))
    tree.strip_tags(["head", "script", "style"], recursive=True)
    for node in tree.css("pre"):
        node.replace_with(_LINE_BREAK + node.text().replace("\n", _LINE_BREAK) + _LINE_BREAK)
    for node in tree.css(_BLOCK_TAGS):
        node.insert_before(_LINE_BREAK)
        node.insert_after(_LINE_BREAK)
    for node in tree.css("td,th"):
        node.insert_after(" ")
    for node in tree.css("sup"):
        if node.text().lstrip("-").isdigit():  # 10<sup>3</sup> is not 103
            node.insert_before("^")
    text = tree.root.text() if tree.root else ""
    if not note.lstrip().startswith("<"):  # plain text with a few tags: keep its line breaks
        text = text.replace("\n", _LINE_BREAK)
    lines = (" ".join(line.split()) for line in text.split(_LINE_BREAK))
    return "\n".join(filter(None, lines))


def continues_markup(fragments: pl.Expr) -> pl.Expr:
    """Return whether each of one note's `fragments` must follow the previous one directly.

    An export cuts a note at a fixed length, and a line break inserted there would split an RTF
    control word, an HTML tag or a character reference.
    """
    previous = fragments.shift()
    is_rtf = fragments.str.contains(_RTF_START, literal=True).any()
    ends_line = previous.str.contains(r"\\(?:par|line|tab)$") & ~fragments.str.contains(r"^d\b")
    is_html = fragments.str.join("").str.contains(_HTML_PATTERN)
    ends_in_tag = previous.str.contains(r"(?:<(?:[a-zA-Z/][^<>]*)?|&#?\w*)$")
    return (is_rtf & ~ends_line) | (is_html & ends_in_tag)


def _escape_placeholders(note: str) -> str:
    """Escape each "<" that starts no element, as in <NAME>, so that the parser keeps it."""
    elements = _TAGS_WITHOUT_END | set(re.findall(r"</([\w:-]+)\s*>", note.lower()))
    return _TAG_START.sub(
        lambda tag: tag[0] if tag[2] or tag[1].lower() in elements else f"&lt;{tag[1]}", note
    )
