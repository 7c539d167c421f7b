import csv
import io
import random
import re
from datetime import datetime
from pathlib import Path
from zipfile import ZipFile

import openpyxl
import pandas as pd
import pytest

from hrn.data.sheets.reading import _simple_record, read_sheet
from hrn.data.sheets.writing import write_csv
from hrn.errors import HrnError
from hrn.limits import LIMITS

ROWS = [
    ["image", "family", "model"],
    ["a.jpg", "None", "0747566"],
    ["b.jpg", "NA", "F/A-18"],
    ["c.jpg", "Citro\u00ebn", ""],
]
CLEAN = "".join(",".join(row) + "\n" for row in ROWS)


def read(content, headers=()):
    path = Path("table.csv")
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return read_sheet(path, headers)


def cells(frame):
    return [list(frame.columns), *frame.to_numpy().tolist()]


def workbook(**sheets):
    book = openpyxl.Workbook()
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    return book


def saved(book, headers=()):
    book.save("book.xlsx")
    return read_sheet(Path("book.xlsx"), headers)


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        CLEAN.replace(",", ";"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", " , "),
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("\n", ",\n,,,\n\n"),
        CLEAN.replace(",\n", ""),
        "Survey, spring\n\n" + CLEAN,
        "sep=;\nSurvey;;\nBy;Jo;\n" + CLEAN.replace(",", ";"),
        CLEAN.replace("b.jpg", "image,family,model\nb.jpg"),
    ],
)
def test_as_the_clean_file(text):
    assert cells(read(text)) == ROWS


def test_rows_are_numbered_as_a_spreadsheet_shows_them():
    assert read('Title\n\na,b\n"two\nlines",1\n\nx,2\n').index.tolist() == [4, 6]


def test_an_index_column_needs_no_header():
    assert cells(read(",a,b\n0,x,y\n1,z,w\n"))[0] == ["unnamed 1", "a", "b"]


def test_expected_headers_tell_the_header_from_a_title_as_wide():
    assert cells(read("By,Jo\nimage,label\na.jpg,x\n", {"image"}))[0] == ["image", "label"]


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le"])
def test_another_encoding_is_named_as_the_cause(encoding):
    for text in [CLEAN, "a,b\n\u00e9,c"]:
        with pytest.raises(HrnError, match=r"table\.csv, line \d.*encoding is not UTF-8"):
            read(text.encode(encoding))


@pytest.mark.parametrize("notes", [['"big', "plain", 'wing 5"'], ['"open', "a", '"Jo" said']])
def test_tabs_with_unbalanced_quotes_lose_no_row(notes):
    text = "note\tid\n" + "".join(f"{note}\t{at}\n" for at, note in enumerate(notes))
    assert read(text)["note"].tolist() == notes


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ("a,b\n", "no rows below its header"),
        ('a,b\n1,2\n3,"open\n4,5\n', "row 3: a quote"),
        ("a,b\n1,2\n3,Jay, Blue\n", "row 3: 'Blue' lies beyond the 2 columns"),
    ],
)
def test_faults_are_named(text, message):
    with pytest.raises(HrnError, match=message):
        read(text)


@pytest.mark.parametrize(("name", "message"), [("a.xls", "Save it as"), ("a.xlsx", "not a work")])
def test_files_that_cannot_be_opened(name, message):
    Path(name).write_text(CLEAN)
    with pytest.raises(HrnError, match=message):
        read_sheet(Path(name))


def test_too_many_rows(monkeypatch):
    monkeypatch.setitem(LIMITS, "rows", 2)
    with pytest.raises(HrnError, match="more than 2 rows"):
        read(CLEAN)


def test_a_long_cell_is_read_up_to_the_limit(monkeypatch):
    text, theirs = f'a,b\n1,"{"x," * 100_000}"\n', csv.field_size_limit()
    assert len(read(text)["b"].item()) == 200_000
    monkeypatch.setitem(LIMITS, "characters in a cell", 1000)
    with pytest.raises(HrnError, match="row 2, has more than 1,000 characters in a cell"):
        read(text)
    assert csv.field_size_limit() == theirs


def rewritten(book, *changes):
    """The table in a workbook whose XML has been edited."""
    book.save(content := io.BytesIO())
    with ZipFile(content) as source, ZipFile("book.xlsx", "w") as copy:
        for name in source.namelist():
            xml = source.read(name).decode()
            for old, new in changes:
                xml = re.sub(old, new, xml)
            copy.writestr(name, xml)
    return read_sheet(Path("book.xlsx"))


def test_formulas_count_only_with_a_saved_value():
    book = workbook(a=[["a", "b"], ["Jay", "=A2"], ["Tit", "=A3"]])
    with pytest.raises(HrnError, match="formulas in B2, B3 have no saved value"):
        saved(book)
    computed = r'(<c r="B\d")(><f>A\d</f>)<v ?/?>(</v>)?', r'\1 t="str"\2<v>Jay</v>'
    assert rewritten(book, computed)["b"].tolist() == ["Jay", "Jay"]


def test_strict_open_xml():
    usual = r"http://schemas.openxmlformats.org/(spreadsheetml|officeDocument)/2006/(main|rel)"
    assert cells(rewritten(workbook(a=ROWS), (usual, r"http://purl.oclc.org/ooxml/\1/\2"))) == ROWS


def test_cells_far_from_the_table():
    book = workbook(a=ROWS)
    with pytest.raises(HrnError, match="more than 5,000,000 rows"):
        rewritten(book, (r'r="(\D?)4"', r'r="\g<1>900000000"'))
    book["a"]["XFD1"] = "far"
    assert list(saved(book)) == [*ROWS[0], "far"]


def test_a_workbooks_table_is_found_wherever_it_is():
    moved = [["Survey"], [], *([None, *row] for row in ROWS)]
    assert cells(saved(workbook(about=[["Read me"]] * 9, labels=moved), {"image"})) == ROWS


def test_a_second_sheet_of_labels_is_not_passed_over_silently(caplog):
    saved(workbook(train=ROWS, test=ROWS[:2]), {"image"})
    assert "only the sheet 'train' is read, not test" in caplog.text


def test_a_workbooks_cells_read_as_they_show():
    book = workbook(a=[list("abcd"), ["Jay", 747566, 737.0, datetime(2024, 3, 1)], [None, 1, 1.5]])
    book["a"]["B2"].number_format = "0000000"
    book["a"].merge_cells("A2:A3")
    assert cells(saved(book))[1:] == [
        ["Jay", "0747566", "737", "2024-03-01"],
        ["Jay", "1", "1.5", ""],
    ]


@pytest.mark.parametrize("seed", range(30))
def test_any_delimiter_and_quoting_reads_back(seed):
    rng = random.Random(seed)
    delimiter = rng.choice(",;\t")
    rows = [["image", "family", "species"]]
    rows += [["x{}{}{}y".format(*rng.choices('a ,;/>"', k=3)) for _ in range(3)] for _ in range(9)]
    text = io.StringIO()
    quoting = rng.choice([csv.QUOTE_ALL, csv.QUOTE_MINIMAL])
    csv.writer(text, delimiter=delimiter, quoting=quoting).writerows(rows)
    assert cells(read(text.getvalue())) == rows


@pytest.mark.parametrize("seed", range(10))
def test_written_text_is_never_a_formula_and_reads_back(seed):
    rng = random.Random(seed)
    names = [
        "".join(rng.choices("=+-@'\" ,;\n\u00e9a", k=rng.randint(0, 4))).strip() for _ in range(60)
    ]
    frame = pd.DataFrame({"=name": [name + "z" for name in names], "id": "x", "p": 0.5})
    write_csv([frame[:20], frame[20:]], "out.csv")
    assert Path("out.csv").read_bytes().startswith(b"\xef\xbb\xbf")
    with Path("out.csv").open(encoding="utf-8-sig", newline="") as file:
        assert not any(row[0].lstrip()[0] in "=+-@" for row in csv.reader(file))
    assert cells(read_sheet(Path("out.csv"))) == cells(frame.astype(str))


def test_numbers_and_blanks_are_written_as_they_are():
    out = io.StringIO()
    write_csv([pd.DataFrame({"a": ["-33.5", None, "\r=1"], "b": [-1.5, None, 2]})], out)
    assert out.getvalue() == 'a,b\n-33.5,-1.5\n,\n"\'\n=1",2.0\n'


def test_a_terminal_gets_no_control_characters():
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    write_csv([pd.DataFrame({"a": ["\x1b[2J"]})], out := Terminal())
    assert out.getvalue() == "a\n\\x1b[2J\n"


def test_a_failed_write_leaves_the_old_file():
    def frames():
        yield pd.DataFrame({"a": [1]})
        raise KeyboardInterrupt

    Path("out").mkdir()
    Path("out/a.csv").write_text("old")
    with pytest.raises(KeyboardInterrupt):
        write_csv(frames(), "out/a.csv")
    assert [path.read_text() for path in Path("out").iterdir()] == ["old"]


def test_simple_lines_are_read_as_the_csv_module_reads_them():
    rng, simple = random.Random(0), 0
    for _ in range(3000):
        line = "".join(rng.choices('a,,"" ', k=rng.randint(1, 9))).rstrip() + "\n"
        if '"' in line and (record := _simple_record(line, ",")) is not None:
            expected = next(csv.reader([line], skipinitialspace=True, strict=True))
            assert [*map(str.strip, record.split("\0"))] == [*map(str.strip, expected)]
            simple += 1
    assert simple > 50
