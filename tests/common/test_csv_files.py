"""Names stay text in CSV files, and read back as they were."""

import csv
import io
import os
import random

import pytest

from common import csv_files
from common.errors import UsageError

CONVERTED = [
    *("=1+1", "\t=3+3", "\r=1", " =1", "@SUM(A1)", "+1", "-x", "\uff1d1", "'quoted"),
    *("007", "3-4", "1/2", "1.50", "1,000", "1E5", "2.3e-4", "123456789012", "5%", "$5", "(5)"),
    *("12:30", "2 pm", "2024-01-31T10:00:00", "MARCH1", "Sept2", "1-Dec", "May 5, 2020"),
    *("TRUE", "false", "#N/A", "#DIV/0!", "cat "),
]
LEFT_ALONE = [
    *("cat", "0", "12", "007.jpg", "3-4/a.png", "n01440764", "march", "marching1", "mayfly 2"),
    *("men's shoes", "a=b", "Müller", "腫瘍", "true north", "#1 fan", "a\\b", "T1", "e", "."),
]
AWKWARD = ["cr\rname", "lf\nname", "both\r\nname", 'Ré,"腫瘍"', "a;b", os.fsdecode(b"caf\xe9")]


def plain_reader(content):
    return list(csv.reader(io.StringIO(content.decode("utf-8-sig"), newline="")))


@pytest.mark.parametrize("name", CONVERTED)
def test_what_a_spreadsheet_would_convert_gets_an_apostrophe(name):
    assert plain_reader(csv_files.encode(["name"], [[name]]))[1] == [f"'{name}"]


def test_ordinary_names_and_real_numbers_are_written_as_they_are():
    content = csv_files.encode(LEFT_ALONE, [[-0.5, 7, 1e-08, None, True]])
    assert content.startswith(b"\xef\xbb\xbf")
    assert plain_reader(content) == [LEFT_ALONE, ["-0.5", "7", "1e-08", "", "True"]]


def test_no_name_splits_a_row():
    rows = plain_reader(csv_files.encode(["name", "n"], [[name, 1] for name in AWKWARD]))
    assert rows[1:] == [[name, "1"] for name in [*AWKWARD[:-1], "caf\\udce9"]]


def test_any_name_reads_back(tmp_path):
    pieces = [*"'\\\"=,;\r\n\t 0-é", "udce9", "u005c", "\udce9", "mar", "1", "true"]
    draw = random.Random(0)
    names = ["".join(draw.choices(pieces, k=draw.randrange(6))) for _ in range(5000)]
    (tmp_path / "a.csv").write_bytes(csv_files.encode(["name"], [[name] for name in names]))
    assert csv_files.read(tmp_path / "a.csv") == [["name"], *([name] for name in names)]


@pytest.mark.parametrize(("delimiter", "encoding"), [(";", "utf-8"), ("\t", "utf-16")])
def test_a_file_that_a_spreadsheet_saved_again_reads_back(tmp_path, delimiter, encoding):
    rows = [["file", "label"], *([name, "x"] for name in CONVERTED + LEFT_ALONE + AWKWARD)]
    with (tmp_path / "a.csv").open("w", encoding=encoding, newline="") as file:
        cells = plain_reader(csv_files.encode(rows[0], rows[1:]))
        csv.writer(file, delimiter=delimiter).writerows(cells)
    assert csv_files.read(tmp_path / "a.csv") == rows


def test_a_name_typed_by_hand_keeps_its_apostrophe():
    assert csv_files.unprotect("'s-Hertogenbosch") == "'s-Hertogenbosch"


def test_a_stray_quote_is_refused_and_swallows_no_rows(tmp_path):
    (tmp_path / "a.csv").write_text('file,label\n"a,cat\nb,dog\n')
    with pytest.raises(UsageError, match=r"a\.csv, line 3"):
        csv_files.read(tmp_path / "a.csv")
