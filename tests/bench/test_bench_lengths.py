"""A user's lengths reach the benchmark as they were meant, however they were saved, or the cause is named."""

import io
import json
import random
import sys
from collections import Counter
from pathlib import Path
from statistics import mean

import numpy as np
import pytest

sys.path.insert(0, str(Path(__file__).parents[2] / "bench"))

from test_bench import chosen

from cases.lengths import parse_lengths, read_lengths
from cases.packs import sample_packs

LENGTHS = [812, 77, 3000]


def saved(function, values, **options):
    file = io.BytesIO()
    function(file, values, **options)
    return file.getvalue()


def read(tmp_path, content, column=None):
    path = tmp_path / "lengths"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_lengths(path, column)


FORMS = {
    "lines": "812\n77\n3000\n",
    "windows": b'\xef\xbb\xbf 812 \r\n\r\n"77",\r\n3000.0',
    "commas": "812,77,3000",
    "spaces": "812  77 3000\n",
    "wrapped": "812, 77,\n3000\n",
    "empty documents": "812 0 77 3000",
    "header": "size\n812\n77\n3000\n",
    "header of two words": "token count\n812\n77\n3000\n",
    "named column": 'id,text,num_tokens\n1,"a; b, c",812\n2,"two\nlines",77\n3,,3000\n',
    "semicolons": "Report of May\n\nid;share;Length\n1;0,2;812\n2;0,1;77\n3;0,7;3000\n;;\n",
    "units": "id,length\n-,-\n1,812\n2,77\n3,3000\n",
    "trailing separator": "length;\n812;\n77;\n3000;\n",
    "tabs": "name\tseq_len\na b\t812\nc\t77\nd\t3000\n",
    "aligned": "id  length\n 1     812\n 2      77\n 3    3000\n",
    "other encoding": "name,length\né,812\nè,77\nà,3000\n".encode("cp1252"),
    "pandas index": ",n\n0,812\n1,77\n2,3000\n",
    "pandas series": ",0\n0,812\n1,77\n2,3000\n",
    "json": json.dumps(LENGTHS, indent=1),
    "json columns": json.dumps({"name": "x", "id": [1, 2, 3], "lengths": LENGTHS}),
    "json records": json.dumps([{"id": 1, "length": length} for length in LENGTHS]),
    "json lines": "".join(json.dumps({"length": length}) + "\n" for length in LENGTHS),
    "printed array": str(np.array(LENGTHS)),
    "npy": saved(np.save, np.array(LENGTHS, np.uint16)),
    "npy column": saved(np.save, np.array(LENGTHS, np.float32)[:, None]),
    "savetxt": saved(np.savetxt, LENGTHS, header="3 lengths, in tokens", footer="end"),
    "savetxt row": saved(np.savetxt, [LENGTHS], delimiter=","),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_the_same_lengths(tmp_path, form):
    assert read(tmp_path, FORMS[form]) == LENGTHS


@pytest.mark.parametrize(
    ("content", "column"),
    [
        ("chars,words\n9,812\n9,77\n9,3000\n", "words"),
        ("1,812\n2,77\n3,3000\n", "2"),
        ("812 77\n3000 0\n", "all"),
    ],
)
def test_a_file_with_several_columns_asks_which(tmp_path, content, column):
    with pytest.raises(ValueError, match="say with --lengths-column"):
        read(tmp_path, content)
    assert read(tmp_path, content, column) == LENGTHS
    with pytest.raises(ValueError, match="there is no column 'absent'"):
        read(tmp_path, content, "absent")


@pytest.mark.parametrize("line", ["1,024", "1,500", '"1,500"', "1.000", "1 500", "-3", "2.5", "#N/A", "nan", "1e999"])
@pytest.mark.parametrize("header", ["", "length\n"])
def test_a_value_that_could_be_misread_is_refused_with_its_line(tmp_path, header, line):
    with pytest.raises(ValueError, match=f"line {2 + bool(header)} "):
        read(tmp_path, f"{header}12\n{line}\n")


REFUSED = {
    "no number": "length\n",
    "line 2 holds 'NaN'": "length\nNaN\n77\n",
    "hold no token": "[]",
    "thousands separator": "812, 1,500, 77",
    "as offsets do": "0\n812\n889\n3889\n",
    "histogram": "length,count\n812,3\n77,9\n",
    "line 4 is a total": "id,length\na,812\nb,77\nTotal,889\n",
    "line 3 holds '2,'": "id,length\n1,812\n2,\n",
    "item 2 holds 'None'": "[812, null]",
    "item 1 holds 'True'": saved(np.save, [True, False]),
    "is not JSON": "[812, 77",
    "neither UTF-8": "812\n77\n".encode("utf-16"),
    "allow_pickle": saved(np.save, np.array([{}], object)),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_a_file_that_is_not_lengths_is_refused_with_the_cause(tmp_path, cause):
    with pytest.raises(ValueError, match=cause):
        read(tmp_path, REFUSED[cause])


@pytest.mark.parametrize("typed", ["812 77 3000", "812,77,3000", "812, 77, 3000", "[812, 77, 3000]", "812,77 3000"])
def test_typed_lengths_are_one_pack(typed):
    assert parse_lengths([typed]) == LENGTHS
    assert {(case.workload, case.lengths) for case in chosen("--lengths", *typed.split())} == {("own", (*LENGTHS,))}


def test_packs_stand_for_the_whole_of_a_sorted_file(tmp_path):
    draw = random.Random(0).lognormvariate
    lengths = sorted(min(round(draw(5, 1)) + 1, 4096) for _ in range(50_000))
    np.save(tmp_path / "lengths.npy", lengths)
    cases = chosen("--dtype", "float32", "--lengths-file", str(tmp_path / "lengths.npy"))
    assert [case.workload for case in cases] == [f"own-{number}" for number in range(1, 6)]
    assert {sum(case.lengths) for case in cases} == {case.shape.tokens for case in cases} == {4096}
    pairs = mean(sum(length**2 for length in case.lengths) for case in cases)
    assert pairs / 4096 == pytest.approx(sum(length**2 for length in lengths) / sum(lengths), rel=0.15)
    assert sample_packs(lengths, 4096, 5, 0) == [case.lengths for case in cases] != sample_packs(lengths, 4096, 5, 1)


def test_only_a_packs_last_document_and_those_longer_than_a_pack_are_cut():
    assert sample_packs([3000] * 9, 4096, 2, 0) == [(3000, 1096)] * 2
    assert Counter(sample_packs([9000, 2048, 2048], 4096, 5, 0)) == {(4096,): 1, (2048, 2048): 1}


@pytest.mark.parametrize("header", ["max_length,n_tok", "max_length,size", "char_len,size", "length,num_tokens"])
def test_it_asks_when_two_columns_could_be_meant(tmp_path, header):
    content = f"{header}\n4096,812\n4096,77\n4096,3000\n"
    with pytest.raises(ValueError, match=f"which of these holds the lengths: {header.replace(',', ', ')}"):
        read(tmp_path, content)
    assert read(tmp_path, content, header.split(",")[1]) == LENGTHS


@pytest.mark.parametrize("name", ["max_length", "n_chars"])
def test_it_asks_before_it_takes_a_lone_column_of_limits_or_characters(tmp_path, name):
    content = f"{name}\n812\n77\n3000\n"
    with pytest.raises(ValueError, match="--lengths-column"):
        read(tmp_path, content)
    assert read(tmp_path, content, name) == LENGTHS


def test_json_from_pandas_or_of_one_record_or_of_tokens(tmp_path):
    assert read(tmp_path, '{"id":{"0":1,"1":2,"2":3},"length":{"0":812,"1":77,"2":3000}}') == LENGTHS
    assert read(tmp_path, '{"id": 1, "length": 812}\n') == [812]
    with pytest.raises(ValueError, match="a document's tokens: give their number"):
        read(tmp_path, '{"input_ids": [5, 6]}\n{"input_ids": [7]}\n')


def test_it_names_the_column_that_it_took(tmp_path, capsys):
    assert read(tmp_path, "id,n_tok\n1,812\n2,77\n3,3000\n") == LENGTHS
    assert "'n_tok'" in capsys.readouterr().err


@pytest.mark.parametrize("delimiter", ",;\t")
@pytest.mark.parametrize(
    "rows",
    [
        'length|text\n812|"a\n77|b\n3000|c\n',
        'length|text\n812|"a\n77|b"\n3000|c\n',
        'text|length\n"a|812\n"b|77\nc|3000\n',
        'text|length\n"a|812\nb|77\na 5" disk|3000\n',
        'length\n"812\n77\n3000\n',
    ],
)
def test_a_stray_quote_drops_no_row(tmp_path, rows, delimiter):
    with pytest.raises(ValueError, match=r"line 2 holds .*quote"):
        read(tmp_path, rows.replace("|", delimiter))
