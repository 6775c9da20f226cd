"""CSV, as spreadsheets save it and as they may safely open it."""

import contextlib
import csv
import io
import itertools
import logging
import re
import unicodedata
from collections.abc import Generator, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

from openllm.batch.columns import hint_for, places_of, unused_name
from openllm.batch.job import Row
from openllm.server.limits import MAX_BODY_BYTES
from openllm_core.exceptions import ValidationError

logger = logging.getLogger("openllm")

SUFFIXES = (".csv", ".tsv", ".tab", ".txt")

_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\uffff"
"""For a single column, in which a spreadsheet quotes only its own delimiter. It is not a character of any text."""
_HEAD_LINES = 50
_NUMBER = re.compile(r"[-+]?[0-9][0-9.,]*(?:[eE][-+]?[0-9]+)?%?")


class _Header(NamedTuple):
    headings: list[str]
    delimiter: str
    first_line: int
    last_line: int
    may_be_title: bool
    """Whether only its first cell has text, or a blank row follows it."""


class Table:
    """The header is the row that has the wanted names, which also settles the delimiter without a guess."""

    def __init__(self, path: Path, names: Sequence[str]) -> None:
        csv.field_size_limit(MAX_BODY_BYTES)
        self._path = path
        with contextlib.closing(self._lines()) as lines:
            head = list(itertools.islice(lines, _HEAD_LINES))
        self._header = self._find_header(head, names)
        self.delimiter = self._header.delimiter if len(self._header.headings) > 1 else _NO_DELIMITER
        self.columns: dict[str, str] = {}
        """The heading for each key of a row's data. Headings may be empty, or the same."""
        for number, heading in enumerate(self._header.headings, 1):
            self.columns[unused_name(heading or f"column_{number}", self.columns)] = heading
        self._keys = {name: self._key_of(name) for name in names}
        above = head[: self._header.first_line - 1]
        if any(line.strip(f'{_DELIMITERS}" \n') and not line.lstrip('"').startswith("sep=") for line in above):
            logger.warning("The header of %s is on line %d. What is above it is left out.", path, len(above) + 1)

    def rows(self) -> Iterator[Row]:
        """Those with no text in any cell are left out."""
        num_skipped, width = self._header.last_line, len(self.columns)
        reader = _reader(itertools.islice(self._lines(), num_skipped, None), self.delimiter, strict=True)
        while True:
            line = num_skipped + reader.line_num + 1
            try:
                cells = next(reader)
            except StopIteration:
                return
            except csv.Error as error:
                problem = f"a quote that is not closed, or text after a closing quote ({error})"
                if num_skipped + reader.line_num > line:  # It may have swallowed other rows.
                    raise ValidationError(f"The row at line {line} of {self._path} has {problem}: mend it.") from None
                yield Row(line, {}, f"Line {line} has {problem}.")
                continue
            if not _is_blank(cells):
                data = dict(zip(self.columns, itertools.chain(cells, itertools.repeat("")), strict=False))
                excess = f"Line {line} has {len(cells)} cells and the header {width}: put quotes around its text."
                yield Row(line, data, None if _is_blank(cells[width:]) else excess)

    def text_of(self, row: Row, name: str) -> str:
        return unicodedata.normalize("NFC", row.data[self._keys[name]].strip())

    def _lines(self) -> Generator[str, None, None]:
        try:
            with self._path.open(encoding="utf-8-sig") as file:
                while line := file.readline(MAX_BODY_BYTES + 1):
                    if len(line) > MAX_BODY_BYTES:
                        raise ValidationError(f"{self._path} has a line of over {MAX_BODY_BYTES} characters.")
                    yield line
        except UnicodeDecodeError:
            raise ValidationError(f'{self._path} is not UTF-8 text: save it as "CSV UTF-8".') from None

    def _find_header(self, head: Sequence[str], names: Sequence[str]) -> _Header:
        def missing(header: _Header) -> list[str]:
            return [name for name in names if not places_of(name, header.headings)]

        def rank(header: _Header) -> tuple[int, ...]:
            is_whole = not missing(header)
            return len(missing(header)), is_whole and header.may_be_title, header.first_line, -len(header.headings)

        best = min((each for delimiter in _DELIMITERS for each in _candidates(head, delimiter)), key=rank, default=None)
        if best is None:
            raise ValidationError(f"{self._path} is empty.")
        for name in missing(best):
            raise ValidationError(f"{self._path} has no column for {{{name}}}.{hint_for(name, best.headings)}")
        return best

    def _key_of(self, name: str) -> str:
        place, *others = places_of(name, self._header.headings)
        if others:
            both = f"Columns {place + 1} and {others[0] + 1} of {self._path}"
            raise ValidationError(f"{both} could both be {{{name}}}: rename one.")
        return list(self.columns)[place]


def _candidates(head: Sequence[str], delimiter: str) -> Iterator[_Header]:
    reader, records = _reader(head, delimiter, strict=False), [([""], 0)]
    with contextlib.suppress(csv.Error):  # A cell that is too long is for `rows` to report.
        for cells in reader:
            records.append((cells, reader.line_num))
    for (_, before), (cells, end), (following, _) in zip(records, records[1:], [*records[2:], ([], 0)], strict=False):
        if not _is_blank(cells):
            may_be_title = _is_blank(cells[1:]) or _is_blank(following)
            yield _Header([cell.strip() for cell in cells], delimiter, before + 1, end, may_be_title)


class _Reader(Protocol):
    @property
    def line_num(self) -> int: ...
    def __iter__(self) -> Iterator[list[str]]: ...
    def __next__(self) -> list[str]: ...


def _reader(lines: Iterable[str], delimiter: str, *, strict: bool) -> _Reader:
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)


def _is_blank(cells: Iterable[str]) -> bool:
    return not any(cell.strip() for cell in cells)


def csv_line(cells: Iterable[str], delimiter: str) -> str:
    """Every cell is quoted, since a spreadsheet may be set to split at other delimiters as well as this one."""
    line = io.StringIO()
    csv.writer(line, delimiter=delimiter, quoting=csv.QUOTE_ALL).writerow(map(_as_text, cells))
    return line.getvalue()


def _as_text(cell: str) -> str:
    """A spreadsheet runs a cell that begins like a formula, quoted or not, unless an apostrophe comes first."""
    first = next((letter for letter in cell if letter.isprintable() and not letter.isspace()), "")
    is_formula = unicodedata.normalize("NFKC", first) in ("=", "+", "-", "@")
    return f"'{cell}" if is_formula and not _NUMBER.fullmatch(cell.strip()) else cell
