"""Streaming writers for tables that are produced in batches.

Each column is a `Strings`, a vector or a matrix. Except in npz, a matrix is split into the columns
name_0, name_1, and so on.
"""

import io
import shutil
import tempfile
import zipfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import IO, Any, BinaryIO

import numpy as np
import polars as pl

from topicmill.common.errors import TopicmillError
from topicmill.common.files import reserve_temporary_path
from topicmill.kernels.text.strings import Strings

TableBatches = Iterator[dict[str, Any]]
_FORMULA_PATTERN, _NUMBER_PATTERN = r"^\s*[=+\-@]|^[\t\r]", r"^[+-]?\d+(\.\d+)?$"
_ESCAPE_REASON = (
    "cells given a leading apostrophe, as a spreadsheet would run them as formulas"
    " (.parquet, .jsonl and .xlsx keep them unchanged)"
)
_EXCEL_LIMITS = "1,048,576 rows, 16,384 columns and 32,767 characters in a cell"


def _create_frame(columns: dict[str, Any]) -> pl.DataFrame:
    flat_columns = {}
    for name, column in columns.items():
        if isinstance(column, Strings):
            flat_columns[name] = pl.Series(column.decode_all(), dtype=pl.String)
        elif isinstance(column, np.ndarray) and column.ndim == 2:
            flat_columns |= {f"{name}_{index}": values for index, values in enumerate(column.T)}
        else:
            flat_columns[name] = column
    return pl.DataFrame(flat_columns)


@contextmanager
def _create_spool_directory(file: BinaryIO) -> Iterator[Path]:
    """Create it next to `file`, since the system's temporary directory is often small or in RAM."""
    with reserve_temporary_path(Path(file.name).with_name("spool")) as directory:
        directory.mkdir(0o700)
        yield directory


def _write_delimited(separator: str, tables: TableBatches, file: BinaryIO) -> Counter[str]:
    """Write CSV or TSV. A leading apostrophe stops spreadsheets from evaluating a cell like =A1."""
    text, changes = pl.col(pl.String), Counter[str]()
    is_formula = text.str.contains(_FORMULA_PATTERN) & ~text.str.contains(_NUMBER_PATTERN)
    escaped = pl.when(is_formula).then("'" + text).otherwise(text).name.keep()
    for index, frame in enumerate(map(_create_frame, tables)):
        if count := sum(frame.select(is_formula.sum()).row(0)):
            changes[_ESCAPE_REASON] += count
            frame = frame.with_columns(escaped)
        file.write(frame.write_csv(include_header=index == 0, separator=separator).encode())
    return changes


def write_space_separated(frame: pl.DataFrame, file: Any) -> None:
    """Write `frame` without a header or quotes, as other tools' model formats require."""
    file.write(frame.write_csv(include_header=False, separator=" ", quote_style="never").encode())


def write_json_lines(batches: Iterable[bytes], file: BinaryIO, as_array: bool) -> None:
    """Write batches of complete JSON lines, either unchanged or as the items of one array."""
    if not as_array:
        file.writelines(batches)
        return
    file.write(b"[")
    for index, batch in enumerate(filter(None, batches)):
        file.write(b",\n" * bool(index) + batch[:-1].replace(b"\n", b",\n"))
    file.write(b"]\n")


def _write_json(as_array: bool, tables: TableBatches, file: BinaryIO) -> None:
    write_json_lines(
        (_create_frame(table).write_ndjson().encode() for table in tables), file, as_array
    )


def _write_parquet(tables: TableBatches, file: BinaryIO) -> None:
    with _create_spool_directory(file) as directory:
        batch_paths = []
        for index, frame in enumerate(map(_create_frame, tables)):
            frame.write_parquet(buffer := io.BytesIO(), compression="uncompressed")
            batch_paths.append(directory / str(index))
            batch_paths[-1].write_bytes(buffer.getbuffer())
        try:
            pl.scan_parquet(batch_paths, glob=False).sink_parquet(file)
        except pl.exceptions.ComputeError as error:  # how polars reports a failed write
            raise OSError(str(error).splitlines()[0]) from error


def _write_excel(tables: TableBatches, file: BinaryIO) -> None:
    import xlsxwriter  # slow to import

    # Cast via strings, so that a float32 of 0.1 is not written as 0.10000000149.
    widened = pl.col(pl.Float32).cast(pl.String).cast(pl.Float64)
    with _create_spool_directory(file) as directory:
        options = {"constant_memory": True, "tmpdir": directory, "nan_inf_to_errors": True}
        workbook = xlsxwriter.Workbook(buffer := io.BytesIO(), options | {"use_zip64": True})
        sheet, row_index = workbook.add_worksheet(), 0
        sheet.add_write_handler(str, type(sheet).write_string)  # never a formula or a link
        for frame in map(_create_frame, tables):
            header = [frame.columns] * (row_index == 0)
            for row in *header, *frame.with_columns(widened).iter_rows():
                if sheet.write_row(row_index, 0, row):
                    raise TopicmillError(
                        f"row {row_index + 1:,} of the output exceeds Excel's limits of"
                        f" {_EXCEL_LIMITS}; write .parquet or .csv instead"
                    )
                row_index += 1
        try:
            workbook.close()
        except xlsxwriter.exceptions.FileCreateError as error:
            raise error.args[0] from None
    file.write(buffer.getbuffer())


def _write_npz(tables: TableBatches, file: BinaryIO) -> None:
    """Spool numeric columns, because an .npy header needs the length. Strings stay in memory."""
    strings: dict[str, list[str]] = {}
    scalars: dict[str, np.ndarray] = {}
    spools: dict[str, tuple[IO[bytes], np.ndarray]] = {}
    with ExitStack() as stack, zipfile.ZipFile(file, "w") as archive:
        for name, column in (item for columns in tables for item in columns.items()):
            if isinstance(column, Strings):
                strings.setdefault(name, []).extend(column.decode_all())
            elif isinstance(column, pl.Series) and column.dtype == pl.String:
                strings.setdefault(name, []).extend(column.fill_null(""))
            elif (column := np.asarray(column)).dtype.kind == "U":
                strings.setdefault(name, []).extend(column)
            elif column.ndim == 0:
                scalars[name] = column
            else:
                if name not in spools:
                    spool = stack.enter_context(tempfile.TemporaryFile(dir=Path(file.name).parent))
                    spools[name] = spool, column[:1]
                spools[name][0].write(np.ascontiguousarray(column).data)
        for name, values in (scalars | {n: np.array(s, str) for n, s in strings.items()}).items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, values)
        for name, (data, first_row) in spools.items():
            shape = (
                data.tell() // (first_row.itemsize * int(np.prod(first_row.shape[1:]))),
                *first_row.shape[1:],
            )
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array_header_1_0(
                    member, {"descr": first_row.dtype.str, "fortran_order": False, "shape": shape}
                )
                data.seek(0)
                shutil.copyfileobj(data, member)


# Writers by file suffix, the default first. One that changes cells returns their counts by reason.
TABLE_WRITERS: dict[str, Callable[[TableBatches, BinaryIO], Counter[str] | None]] = {
    "csv": partial(_write_delimited, ","),
    "tsv": partial(_write_delimited, "\t"),
    "jsonl": partial(_write_json, False),
    "json": partial(_write_json, True),
    "parquet": _write_parquet,
    "xlsx": _write_excel,
    "npz": _write_npz,
}
