"""The markup in which translators keep text: WMT's SGML and XML test sets, and TMX translation memories."""

import html
import itertools
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple, NoReturn
from xml.parsers import expat

from transformer_jax.data.readers.tables import Table, require_narrow
from transformer_jax.data.readers.text import COMPRESSED_SUFFIX, MAX_LINE_CHARACTERS, flag
from transformer_jax.errors import UserError

_ROOT = re.compile(r"\s*+(?:<(?:\?.*?\?|!--.*?--|!DOCTYPE[^[>]*+(?:\[.*?\]\s*)?)>\s*+)*+<([\w:.-]+)[\s/>]", re.S | re.I)
_KINDS = {"tmx": "tmx", "dataset": "xml"} | dict.fromkeys(["srcset", "refset", "tstset", "mteval", "seg"], "sgml")
_OTHER_ROOTS = {"html", "xliff", "doc", "url", "tei", "document"}
_CODES = {"bpt", "ept", "ph", "it", "ut"}  # In TMX these hold the formatting of the original file, and no text.

Segments = Iterator[tuple[int, dict[str, str]]]  # A line, and the text of one segment by column.


def markup_kind(name: str, start: str) -> str | None:
    """`sgml`, `xml` or `tmx`, or the name of other markup, from how a file begins. `<2de> Hello` is still text."""
    root = found[1].lower() if (found := _ROOT.match(start)) else ""
    if root in _KINDS:
        return _KINDS[root]
    suffix = re.search(r"\.(sgml?|xml|tmx|x?html?|xlf|xliff)" + COMPRESSED_SUFFIX, name.lower())
    is_declared = re.match(r"\s*<(\?xml|!DOCTYPE)", start, re.I)
    if is_declared or root in _OTHER_ROOTS or (suffix and start.lstrip().startswith("<")):
        return {"html": "HTML", "xliff": "XLIFF", "": "XML or SGML"}.get(root, f"XML or SGML that begins with <{root}>")
    return None


def other_markup(name: str, kind: str) -> UserError:
    return UserError(
        f"{name} is {kind}. The markup that can be read is WMT's SGML and XML, and TMX.",
        f"Save its sentences one on each line. To take its lines as they are, give {flag('format', 'text')}.",
    )


def _one_line(text: str) -> str:
    """Line breaks and indentation inside a segment are the file's layout."""
    return " ".join(line.strip() for line in text.strip().split("\n"))


def _table(name: str, segments: Segments, ahead: int | None, ordered: bool = False) -> Table:
    """The first `ahead` segments say which columns there are."""
    head = list(itertools.islice(segments, ahead))
    names = list(dict.fromkeys(column for _, texts in head for column in texts))
    if not names:
        raise UserError(f"{name} is markup with no <seg> of text in it.", "Name a WMT test set or a TMX file.")
    require_narrow(name, len(names))
    rows = ((line, [texts.get(column) for column in names]) for line, texts in itertools.chain(head, segments))
    return Table(names, rows, ordered, sparse=True)


def sgml_table(name: str, blocks: Iterable[str]) -> Table:
    """A column for each `sysid`. These files are not XML: a bare & or < in them is text."""

    def attribute(tag: str, key: str) -> str:
        found = re.search(rf"""\b{key}\s*=\s*("[^"]*"|'[^']*'|\S+)""", tag, re.I)
        return found[1].strip("\"'") if found else ""

    text, line, seen = "".join(blocks), 1, 0
    documents: dict[str, dict[str, list[tuple[int, str]]]] = {}  # By id, and then by column.
    side, system, document = "text", "", ""
    tags = re.finditer(r"<(/?(?:seg|doc|srcset|refset|tstset))(\s[^<>]*+)?>", text, re.I)
    for tag in tags:
        kind, attributes = tag[1].lower(), tag[2] or ""
        line, seen = line + text.count("\n", seen, tag.start()), tag.start()
        if kind == "seg":
            empty = attributes.endswith("/")
            end = tag if empty else next(tags, None)
            if not end or not (empty or end[1].lower() == "/seg"):
                raise UserError(f"{name}, line {line}, has an SGML <seg> with no </seg>.", "Mend it, or copy it again.")
            inside = text[tag.end() : end.start()]
            inside = re.sub(
                r"&(amp|lt|gt|quot|apos|#\d{1,7}|#x[\da-fA-F]{1,6});", lambda x: html.unescape(x[0]), inside
            )
            column = side if side == "source" else f"{side} {system}".strip()
            documents.setdefault(document, {}).setdefault(column, []).append((line, _one_line(inside)))
        elif kind == "doc":
            document, system = attribute(attributes, "docid"), attribute(attributes, "sysid") or system
        elif kind.endswith("set") and kind[0] != "/":
            side = {"srcset": "source", "refset": "reference", "tstset": "system"}[kind]
            system = attribute(attributes, "refid")
    if side != "text" and not re.search(r"</(srcset|refset|tstset|mteval|doc)>\s*$", text[-200:], re.I):
        raise UserError(f"{name} is SGML that is cut off before its closing tag.", "Download or copy it again.")
    return _table(name, itertools.chain.from_iterable(_side_by_side(name, sides) for sides in documents.values()), None)


def _side_by_side(name: str, sides: dict[str, list[tuple[int, str]]]) -> Segments:
    """The segments of one document, in each of its versions."""
    if len(set(map(len, sides.values()))) > 1:
        counts = ", ".join(f"{len(segments)} in {column}" for column, segments in sides.items())
        line = min(segments[0][0] for segments in sides.values())
        raise UserError(f"{name}, line {line}, begins a document with unequal segments: {counts}.", "Mend it.")
    for row in zip(*sides.values(), strict=True):
        yield row[0][0], {column: text for column, (_, text) in zip(sides, row, strict=True)}


class _Event(NamedTuple):
    line: int
    tag: str  # With a slash before it at the element's end. A <seg> comes once, with its text.
    attributes: dict[str, str]
    text: str = ""


def _events(name: str, blocks: Iterable[str]) -> Iterator[_Event]:
    parser, events = expat.ParserCreate(), list[_Event]()
    inside: list[str] = []  # The open elements, from <seg> inwards.
    parts: list[str] = []

    def start(tag: str, attributes: dict[str, str]) -> None:
        if inside or tag == "seg":
            inside.append(tag)
        else:
            events.append(_Event(parser.CurrentLineNumber, tag, attributes))

    def end(tag: str) -> None:
        if not inside:
            events.append(_Event(parser.CurrentLineNumber, f"/{tag}", {}))
        elif inside.pop() and not inside:
            events.append(_Event(parser.CurrentLineNumber, tag, {}, _one_line("".join(parts))))
            parts.clear()

    def characters(text: str) -> None:
        if inside and inside[-1] not in _CODES:
            parts.append(text)

    def refuse_entity(entity: str, *_: object) -> NoReturn:
        raise UserError(
            f"{name}, line {parser.CurrentLineNumber}, has an XML entity of its own, {entity}.",
            "Such an entity is never expanded. Write its text out, and remove the declaration.",
        )

    parser.StartElementHandler, parser.EndElementHandler = start, end
    parser.CharacterDataHandler = characters
    parser.EntityDeclHandler = parser.SkippedEntityHandler = refuse_entity
    try:
        for block in itertools.chain(filter(None, blocks), [""]):
            parser.Parse(block, not block)
            yield from events
            events.clear()
    except expat.ExpatError as error:
        raise UserError(f"{name} is not valid XML: {error}.", "Mend it. If it is cut off, copy it again.") from None


def xml_table(name: str, blocks: Iterable[str]) -> Table:
    """WMT's format since 2021: a document has its source, references and systems' outputs side by side."""

    def segments() -> Segments:
        sides: dict[str, list[tuple[int, str]]] = {}
        column = ""
        for line, tag, attributes, text in _events(name, blocks):
            if tag in ("src", "ref", "hyp"):
                side = {"src": "source", "ref": "reference", "hyp": "system"}[tag]
                author = "" if tag == "src" else attributes.get("translator", attributes.get("system", ""))
                column = f"{side} {author}".strip()
                column += f" ({attributes['lang']})" if "lang" in attributes and tag != "hyp" else ""
            elif tag in ("/src", "/ref", "/hyp"):
                column = ""
            elif tag == "seg" and column:
                sides.setdefault(column, []).append((line, text))
            elif tag in ("/doc", "/dataset"):
                yield from _side_by_side(name, sides)
                sides = {}

    return _table(name, segments(), None)


def tmx_table(name: str, blocks: Iterable[str]) -> Table:
    """A column for each language. That of the header's `srclang` comes first."""

    def in_small_units() -> Iterator[str]:
        size = 0
        for block in blocks:
            size = 0 if "</tu>" in block else size + len(block)
            if size > MAX_LINE_CHARACTERS:
                raise UserError(f"{name} has a <tu> of more than {MAX_LINE_CHARACTERS:,} characters.", "Remove it.")
            yield block

    def units() -> Segments:
        texts: dict[str, str] = {}
        language = source = ""
        for line, tag, attributes, text in _events(name, in_small_units()):
            if tag == "header":
                source = attributes.get("srclang", "").casefold()
            elif tag == "tuv":
                language = attributes.get("xml:lang", attributes.get("lang", "")).casefold()
            elif tag == "seg":
                texts[language] = text
            elif tag == "/tu":
                is_source = {language: source in (language, language.partition("-")[0]) for language in texts}
                yield line, {key: texts[key] for key in sorted(texts, key=is_source.__getitem__, reverse=True)}
                texts = {}

    return _table(name, units(), 1000, ordered=True)
