import numpy as np
import pytest

from streampack.base.arrays import as_matrix, as_table, join_tables, make_table, row_type
from streampack.base.checks import FormatError

ROW = row_type(np.int32, "start", "size")


def test_a_table_is_stored_as_a_matrix_in_the_order_of_its_columns():
    table = join_tables(ROW, [make_table(ROW, 2, start=[1, 2], size=7), make_table(ROW, 1, size=9)])
    assert as_matrix(table[::2]).tolist() == [[1, 7], [0, 9]]
    assert as_table(as_matrix(table).astype(np.uint8), ROW, "spans").tolist() == table.tolist()
    assert len(join_tables(ROW, [])) == 0


def test_a_matrix_of_another_width_is_refused():
    with pytest.raises(FormatError, match="'spans' has the wrong number of columns"):
        as_table(np.zeros((2, 4), np.int32), ROW, "spans")
