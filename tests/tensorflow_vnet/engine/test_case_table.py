"""cases.csv keeps names as text, and survives a user's edits."""

import numpy as np
import pytest

from common import csv_files
from common.errors import UsageError
from tensorflow_vnet.engine import case_table
from tensorflow_vnet.engine.scores import SegmentationMetrics

NAMES = ["007", "3-4", "\t=3+3", "cr\rname", "'quoted"]
LABELS = ["background", "=1+1", 'Ré,"x"']


@pytest.fixture
def table():
    meter = SegmentationMetrics(len(NAMES), LABELS)
    for item in range(len(NAMES)):
        meter.add_mask(item, np.array([[0, item, 1], [0, 8, 4]]))
        meter.lesions[item] = [[item, 0, 3, 3], [np.nan] * 4]
    return case_table.CaseTable(NAMES, {"3-4": "007"}, meter)


def test_a_sorted_table_is_read_back_and_is_not_replaced(table, tmp_path):
    path = case_table.write(tmp_path, table)
    assert all(cell in path.read_bytes() for cell in (b"'007,'=1+1,0.0", b"'3-4", b"'\t=3+3"))
    header, *rows = csv_files.read(path)
    edited = csv_files.encode(["remark", *header], [["fine", *row] for row in rows[::-1]])
    path.write_bytes(edited)
    read_back = case_table.read(tmp_path, len(NAMES), LABELS)
    assert read_back.names == NAMES[::-1]
    assert read_back.list_patients() == table.list_patients()[::-1]
    np.testing.assert_array_equal(read_back.meter.dice, table.meter.dice[::-1])
    np.testing.assert_array_equal(read_back.meter.lesions, table.meter.lesions[::-1])
    assert case_table.write(tmp_path, table) != path and path.read_bytes() == edited


@pytest.mark.parametrize("lost_rows", [1, 2])
def test_a_table_that_has_lost_rows_is_not_pooled(table, tmp_path, lost_rows):
    path = case_table.write(tmp_path, table)
    header, *rows = csv_files.read(path)
    path.write_bytes(csv_files.encode(header, rows[lost_rows:]))
    with pytest.raises(UsageError, match="Undo the edit"):
        case_table.read(tmp_path, len(NAMES), LABELS)
