"""Reads a user's document lengths. What could be read in two ways is refused, with the place and the remedy."""

import csv
import io
import json
import re
import sys
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

ALL_COLUMNS = "all"
NUMBER = re.compile(r"\+?\d+(\.\d*)?([eE][+-]?\d+)?")
# What no header holds: a number, or the mark of one that is missing.
VALUE = re.compile(r"(?i)[+-]?\.?\d.*|-?(nan|inf|infinity)|n/?a|null|none|#(n/a|\S+[!?])")
# 1,024 and 1 024 may be one length or two. 1.000 may be one or a thousand, and 024 is the tail of such a number.
THOUSANDS = re.compile(r"\d{1,3}([, ]\d{3})+")
PART_OF_THOUSANDS = re.compile(r"\d{1,3}(\.\d{3})+|0\d\d")
LENGTH_NAME = re.compile(
    r"(?i)(.*[\W_])?((seq|doc)?len(gth)?s?|n?tok(en)?s|n(um)?.?tok(en)?s?|tok(en)?.?counts?)( *\(.*\))?"
)
# A limit, a statistic or another unit, which may have the name of a length.
OTHER_MEASURE = re.compile(r"(?i)(?<![a-z])(max|min|mean|avg|median|limit|pad|char|byte|word)")
COUNT_NAME = re.compile(r"(?i)counts?|freq(uency)?")
TOTAL_NAME = re.compile(r"(?i)(grand |sub)?totals?:?|sum:?")
# Another column may hold a document's whole text.
csv.field_size_limit(2**31 - 1)


class Row(NamedTuple):
    place: str
    cells: list[Any]
    text: str = ""
    lines: Sequence[str] = ()
    """Several, if a cell is quoted across them."""


def to_length(cell: Any, place: str) -> int:
    if isinstance(cell, list):
        raise ValueError(f"{place} holds a list, which may be a document's tokens: give their number")
    text = str(cell).strip()
    if PART_OF_THOUSANDS.fullmatch(text) or THOUSANDS.fullmatch(text):
        raise ValueError(f"{place} holds {text!r}: write lengths with no thousands separator, decimals or leading zero")
    if not NUMBER.fullmatch(text) or not float(text).is_integer():
        raise ValueError(f"{place} holds {text[:40]!r}, which is not a whole number of tokens")
    return int(float(text))


def checked(lengths: list[int]) -> list[int]:
    """The lengths, without those of empty documents."""
    if not any(lengths):
        raise ValueError("the lengths hold no token")
    if lengths[0] == 0 and len(lengths) > 2 and lengths == sorted(set(lengths)):
        raise ValueError("the numbers rise from 0, as offsets do: give their differences or, if they are lengths, no 0")
    return [length for length in lengths if length]


def listed(lines: Sequence[tuple[str, str]]) -> list[int]:
    """Numbers parted by commas, semicolons or spaces, from pairs of a place and its text."""
    rows = [(place, text.strip(" ,;\t"), re.findall(r"[^\s,;\[\]\"]+", text)) for place, text in lines]
    has_a_list = any(len(words) > 1 and not THOUSANDS.fullmatch(text) for _, text, words in rows)
    for place, text, _ in rows:
        among_single_numbers = len(rows) > 1 and not has_a_list and THOUSANDS.fullmatch(text)
        if among_single_numbers or (re.search(r"\d,? \d", text) and re.search(r"\d,\d{3}\b", text)):
            raise ValueError(
                f"{place} holds {text[:40]!r}, which may have a thousands separator: "
                "leave that out, or part all the lengths in the same way"
            )
    return [to_length(word, place) for place, _, words in rows for word in words]


def parse_lengths(words: Sequence[str]) -> list[int]:
    """Lengths from a command line."""
    return checked(listed([(f"argument {number}", word) for number, word in enumerate(words, 1)]))


def choose_column(names: list[str], column: str | None) -> int:
    """A column with no name is pandas' or R's index."""
    named = [name for name in names if name]
    if column is not None:
        if column in names or (column.isdecimal() and 0 < int(column) <= len(names)):
            return names.index(column) if column in names else int(column) - 1
        raise ValueError(f"there is no column {column!r}, only {', '.join(named)}")
    found = named if len(named) == 1 else [name for name in named if LENGTH_NAME.fullmatch(name)]
    if len(found) != 1 or OTHER_MEASURE.search(found[0]):
        raise ValueError(f"say with --lengths-column which of these holds the lengths: {', '.join(named)}")
    if any(COUNT_NAME.fullmatch(name) for name in named if name != found[0]):
        raise ValueError(f"this may be a histogram. If each row is one document, pass --lengths-column {found[0]}")
    print(f"The lengths are those in the column {found[0]!r}.", file=sys.stderr)
    return names.index(found[0])


def from_table(names: list[str], rows: list[Row], column: str | None) -> list[int]:
    if column == ALL_COLUMNS:
        return [to_length(cell, place) for place, cells, *_ in rows for cell in cells]
    index = choose_column(names, column)
    for place, cells, text, _ in rows:
        if not index < len(cells) <= len(names):
            raise ValueError(f"{place} holds {text[:40]!r}, which does not fit the columns: {', '.join(names)}")
    if rows and TOTAL_NAME.fullmatch(str(rows[-1].cells[0])):
        raise ValueError(f"{rows[-1].place} is a total: remove it")
    return [to_length(cells[index], place) for place, cells, *_ in rows]


def from_bare_table(rows: list[Row], column: str | None) -> list[int]:
    width = len(rows[0].cells)
    if column is None and width > 1:
        raise ValueError(
            f"there are {width} columns and no header: say with --lengths-column which holds the lengths, "
            f"by its number from 1, or say {ALL_COLUMNS}"
        )
    return from_table([str(number + 1) for number in range(width)], rows, column)


def from_values(values: Any, column: str | None) -> list[int]:
    """A list of numbers, of rows or of records, or a dict of columns."""
    if isinstance(values, dict):
        columns = {name: each for name, each in values.items() if isinstance(each, list)}
        # pandas writes a column as a dict from its index.
        columns = columns or {name: [*each.values()] for name, each in values.items() if isinstance(each, dict)}
        if not columns:
            return from_values([values], column)
        return from_values(list(columns.values())[choose_column(list(columns), column)], None)
    items = [(f"item {number}", item) for number, item in enumerate(values, 1)]
    if items and all(isinstance(item, dict) for item in values):
        names = list(values[0])
        return from_table(names, [Row(place, [item.get(name) for name in names]) for place, item in items], column)
    if items and all(isinstance(item, list) for item in values):
        return (
            from_bare_table([Row(place, item, str(item)) for place, item in items], column)
            if items[1:]
            else from_values(values[0], None)
        )
    return [to_length(item, place) for place, item in items]


def split_rows(lines: list[str], delimiter: str) -> list[Row]:
    """The rows that hold anything, without the empty fields at their ends."""
    reader, rows = csv.reader(lines, delimiter=delimiter, skipinitialspace=True), []
    end = 0
    for fields in reader:
        begin, end = end, reader.line_num
        cells = [field.strip() for field in fields]
        while cells and not cells[-1]:
            cells.pop()
        if cells:
            rows.append(Row(f"line {begin + 1}", cells, lines[begin].strip(), lines[begin:end]))
    return rows


def check_quotes(row: Row, delimiter: str) -> None:
    """A stray quote joins the lines after it to its own. Those then all have a number where the first has one."""

    def numbers(line: str) -> set[int]:
        quoted = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
        readings = quoted, [cell for cell in line.split(delimiter) if cell or delimiter != " "]
        return {index for cells in readings for index, cell in enumerate(cells) if NUMBER.fullmatch(cell.strip('"\n '))}

    lines = [line for line in row.lines if line.strip()]
    if lines[1:] and set.intersection(*map(numbers, lines)):
        raise ValueError(
            f"{row.place} holds {row.text[:40]!r}, whose quote joins {len(lines)} lines that look like rows: "
            "close or remove that quote"
        )


def from_text(text: str, column: str | None) -> list[int]:
    # Comments, as np.savetxt writes them, become blank lines.
    lines = ["" if line.split()[:1] == ["#"] else line for line in io.StringIO(text)]

    def rows_of_one_width(delimiter: str) -> int:
        parted = (row for row in split_rows(lines[:1000], delimiter) if row.cells[1:] or row.text.endswith(delimiter))
        return max(Counter(len(row.cells) for row in parted if has_value(row)).values(), default=0)

    delimiter = max("\t;,| ", key=rows_of_one_width)
    rows = split_rows(lines, delimiter)
    for row in rows:
        check_quotes(row, delimiter)
    start = next((index for index, row in enumerate(rows) if has_value(row)), len(rows))
    # pandas calls an unnamed column 0, and leaves its index with no name.
    if start == 0 and rows and rows[0].cells == ["", "0"]:
        start = 1
    if start == len(rows):
        raise ValueError("it holds no number")
    headings, rows = [row.cells for row in rows[:start]], rows[start:]
    if headings and (len(headings[-1]) > 1 or len(rows) > 1 or len(rows[0].cells) == 1):
        # Titles may lie above the names, and units below them.
        naming = [names for names in headings if column in names or any(map(LENGTH_NAME.fullmatch, names))]
        fitting = [names for names in naming if len(names) == len(rows[0].cells)]
        return from_table((fitting or headings)[-1], rows, column)
    if column or (len(rows) > 1 and len({len(row.cells) for row in rows}) == 1):
        return from_bare_table(rows, column)
    return listed([(row.place, row.text) for row in rows])


def has_value(row: Row) -> bool:
    return any(VALUE.fullmatch(cell) for cell in row.cells)


def read_lengths(path: Path, column: str | None = None) -> list[int]:
    """Read .npy, JSON, JSON lines, a table or plain numbers. `column` is a name, a number from 1, or `all`."""
    data = path.read_bytes()
    if data.startswith(np.lib.format.MAGIC_PREFIX):
        return checked(from_values(np.atleast_1d(np.load(io.BytesIO(data))).tolist(), column))
    if b"\0" in data:
        raise ValueError("it is neither UTF-8 text nor .npy: save it as one of those")
    text = data.decode("utf-8-sig", "replace").replace("\r\n", "\n").replace("\r", "\n")
    if not text.lstrip().startswith(("[", "{")):
        return checked(from_text(text, column))
    lines = text.strip().split("\n")
    is_json_lines = len(lines) > 1 and lines[0].rstrip().endswith("}") and lines[0].startswith("{")
    try:
        values = [json.loads(line) for line in lines if line.strip()] if is_json_lines else json.loads(text)
    except json.JSONDecodeError as error:
        # NumPy prints an array in brackets, with no commas.
        if re.fullmatch(r"\[[\d\s.,]+]\s*", text):
            return parse_lengths([" ".join(text.split())])
        raise ValueError(f"it starts as JSON does, but is not JSON: {error}") from error
    return checked(from_values(values, column))
