"""One table as workbooks, Parquet, JSON and packed files, in and out; and folders of documents."""

import datetime
import gzip
import io
import json
import random
import re
import sys
import zipfile

import openpyxl
import pandas as pd
import pyarrow.parquet
import pytest
import xlsxwriter
from support import BONSAI
from support.documents import pdf_of

from rlx_run import RlxError
from rlx_run.jobs.rows.reading import reading
from rlx_run.jobs.tables import json_file, opening, workbook
from rlx_run.jobs.tables.opening import DataFile
from rlx_run.jobs.tables.table import Styled
from rlx_run.text.row_template import Template

LABEL = ["--template", "Spam? {text}", "--choice", "yes", "--choice", "no"]
TEXTS = ["You won, é!", "=1+1", 'Say "hi"\nnow', "007", "NA", "#N/A"]
FRAME = pd.DataFrame(
    {
        "id": [f"00{n}" for n in range(6)],
        "text": TEXTS,
        "count": [1, -2, 3, 40, 5, 6],
        "share": [0.1, 2.5, None, 1e-7, 0.25, 7.5],
        "ok": [True, False] * 3,
    }
)
TEMPLATE = "{id} {text} {count} {share} {ok}"
PROMPTS = [
    "000 You won, é! 1 0.1 True",
    "001 =1+1 -2 2.5 False",
    '002 Say "hi"\nnow 3  True',
    "003 007 40 1e-07 False",
    "004 NA 5 0.25 True",
    "005 #N/A 6 7.5 False",
]


def prompts(path, template="{text}", **how):
    with reading(DataFile(str(path), **how), Template(template)) as given:
        return [str(row.error) if row.error else row.given["prompt"] for row in given.rows()]


def book_of(path, **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return book


def cells_in(path):
    return [list(row) for row in openpyxl.load_workbook(path).active.values]


@pytest.mark.parametrize(
    ("name", "method", "settings"),
    [
        *((f"a.csv{end}", "to_csv", {}) for end in ("", ".gz", ".bz2", ".xz", ".zip")),
        ("a.tsv.gz", "to_csv", {"sep": "\t", "index": False}),
        ("a.xlsx", "to_excel", {"engine": "openpyxl"}),
        ("a.xlsx", "to_excel", {"engine": "xlsxwriter", "index": False}),
        ("a.xlsx", "to_excel", {"startrow": 3, "startcol": 2, "sheet_name": "Data"}),
        ("a.parquet", "to_parquet", {}),
        ("a.parquet.gzip", "to_parquet", {"index": True, "compression": "gzip"}),
        *(("a.json", "to_json", {"orient": x}) for x in ("columns", "index", "split", "table")),
        ("a.json", "to_json", {"indent": 2}),
        ("a.json", "to_json", {"orient": "records", "indent": 2}),
        ("a.json.gz", "to_json", {"orient": "records"}),
        ("a.json", "to_json", {"orient": "records", "lines": True}),
        ("a.jsonl.gz", "to_json", {"orient": "records", "lines": True}),
    ],
)
def test_whatever_pandas_writes_is_the_same_table(tmp_path, name, method, settings):
    getattr(FRAME, method)(tmp_path / name, **settings)
    assert prompts(tmp_path / name, TEMPLATE) == PROMPTS


@pytest.mark.parametrize("method", ["to_csv", "to_excel", "to_parquet"])
@pytest.mark.parametrize("text", ["2024-01-31", "2024-01-31 09:30:00"])
def test_dates_read_alike(tmp_path, method, text):
    path = tmp_path / f"a.{method[3:].replace('excel', 'xlsx')}"
    getattr(pd.DataFrame({"text": pd.to_datetime([text, None]), "n": 1}), method)(path)
    assert prompts(path) == [text, ""]


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le", "UTF8"])
def test_another_encoding(cli, tmp_path, encoding):
    FRAME.to_csv(source := tmp_path / "a.csv", encoding=encoding)
    request = ["batch", BONSAI, "-i", source, "-o", tmp_path / "o.csv", *LABEL]
    if encoding != "UTF8":
        cli(*request).refused(1, "--encoding")
    cli(*request, "--encoding", "ascii").refused(1, "not ascii text")
    cli(*request, "--encoding", "rot13").refused(2, "an encoding")
    assert cli(*request, "--encoding", encoding).status == 0
    assert pd.read_csv(tmp_path / "o.csv", na_filter=False).text.tolist() == TEXTS


@pytest.mark.parametrize("source", ["a.xlsx", "a.parquet", "a.json"])
def test_every_output_has_the_answers_that_csv_gets(cli, tmp_path, source):
    FRAME.to_csv(tmp_path / "a.csv", index=False)
    FRAME.to_excel(tmp_path / "a.xlsx", index=False)
    FRAME.to_parquet(tmp_path / "a.parquet")
    FRAME.to_json(tmp_path / "a.json", orient="records")

    def answered(source, target):
        ran = cli("batch", BONSAI, "-i", tmp_path / source, "-o", tmp_path / target, *LABEL)
        assert ran.status == 0, ran.err
        return tmp_path / target

    added = ["answer", "probability", "probability_yes", "probability_no"]
    expected = pd.read_csv(answered("a.csv", "o.csv"))[added]
    assert pd.read_csv(answered(source, "o.csv.gz"))[added].equals(expected)
    as_parquet = pd.read_parquet(answered(source, "o.parquet"))
    assert as_parquet[added].equals(expected)
    assert as_parquet[FRAME.columns].equals(FRAME)
    header, *rows = cells_in(answered(source, "o.xlsx"))
    assert header == [*FRAME, "answer", "probability", "error", *added[2:]]
    assert [row[:5] for row in rows] == FRAME.astype(object).where(
        FRAME.notna(), None
    ).values.tolist()
    assert [row[6] for row in rows] == pytest.approx(expected.probability.tolist(), rel=1e-15)
    if source == "a.json":
        listed = json.loads(answered(source, "o.json").read_bytes())
        assert pd.DataFrame(listed)[added].equals(expected)
    assert not list(tmp_path.glob("*.partial*"))


def test_text_in_a_workbook_stays_text(cli, tmp_path):
    texts = ["=SUM(A1)", "007", "#N/A", "1e5", "a\x00\x1b\rb", "'quoted", " x ", "😀\ufffe"]
    (source := tmp_path / "a.json").write_text(json.dumps([{"text": one} for one in texts]))
    flags = [*LABEL[:2], "--choice", "=1+1"]
    assert cli("batch", BONSAI, "-i", source, "-o", tmp_path / "o.xlsx", *flags).status == 0
    sheet = openpyxl.load_workbook(tmp_path / "o.xlsx").active
    assert {cell.data_type for column in ("A", "B") for cell in sheet[column]} == {"s"}
    assert prompts(tmp_path / "o.xlsx") == [one.replace("\r", "\n") for one in texts]


def test_a_workbooks_formats_are_kept_and_zeros_in_front_are_read(cli, tmp_path):
    day = datetime.datetime(2024, 1, 31)
    book = book_of(source := tmp_path / "a.xlsx", Data=[["text", "day"], [7, day]])
    book.active["A2"].number_format, book.active["B2"].number_format = "000", "dd/mm/yyyy"
    book.save(source)
    assert prompts(source, "{text} {day}") == ["007 2024-01-31"]
    cli("batch", BONSAI, "-i", source, "-o", tmp_path / "o.xlsx", *LABEL)
    written = openpyxl.load_workbook(tmp_path / "o.xlsx").active[2][:2]
    assert [(c.value, c.number_format) for c in written] == [(7, "000"), (day, "dd/mm/yyyy")]


@pytest.mark.parametrize(
    ("value", "layout", "text"),
    [
        (12345678, "00000\\-0000", "01234-5678"), (2134, "00000;@", "02134"),
        (1234, "00-0", "123-4"), (7, '"INV-"0000', "INV-0007"),
        (7, "0.00", "7"), (1500, "#,##0", "1500"), (0.5, "00", "0.5"),
    ],
)  # fmt: skip
def test_a_code_is_read_as_its_format_shows_it(value, layout, text):
    assert str(Styled(value, layout)) == text


def test_each_formula_gives_its_result_or_else_its_text(tmp_path, caplog):
    with xlsxwriter.Workbook(path := tmp_path / "a.xlsx") as book:
        sheet = book.add_worksheet()
        sheet.write_column("A1", ["text", "=no result", "a_x0041_b"])
        sheet.write_formula("A4", '="0"&"07"', value="007")
        sheet.write_formula("A5", "=1/0", value="#DIV/0!")
    assert (prompts(path)[:3], "row 2 of" in caplog.text) == (
        ["=no result", "a_x0041_b", "007"],
        True,
    )
    edit_part(path, "xl/workbook.xml", lambda xml: xml.replace(b'fullCalcOnLoad="1"', b""))
    assert prompts(path)[3] == "a cell has the error #DIV/0!"


def edit_part(path, part, change):
    with zipfile.ZipFile(path) as old:
        parts = {name: old.read(name) for name in old.namelist()}
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as new:
        for name, data in (parts | {part: change(parts[part])}).items():
            new.writestr(name, data)


def test_a_formula_gives_its_saved_result_and_a_wrong_size_loses_no_row(tmp_path):
    book_of(path := tmp_path / "a.xlsx", Data=[["text"], ["=1+1"], ["b"]])
    edit_part(path, "xl/workbook.xml", lambda xml: xml.replace(b'fullCalcOnLoad="1"', b""))

    def as_saved(xml):
        return re.sub(rb"<v ?/>|<v></v>", b"<v>2</v>", xml).replace(b"A1:A3", b"A1")

    edit_part(path, "xl/worksheets/sheet1.xml", as_saved)
    assert prompts(path) == ["2", "b"]


@pytest.mark.parametrize(
    "rows",
    [
        [["Text"], ["Made today"], ["id", "text"], [1, "a"], [], [2, "b"], [None, ""]],
        [[], [None, "My title"], [], [None, "text"], [None, "a"], [None, "b"]],
        [["Type:", "Text"], ["id", "text", "kind"], [1, "a"], [2, "b", "text"]],
        [["Made by", "me", "on", "Monday"], [], ["id", "text"], [1, "a"], [2, "b"]],
        [["My title"], ["text"], ["a"], ["b"]],
        [["id", "TEXT "], [1, "a", "a note"], [2, "b"]],
    ],
)
def test_a_sheet_as_people_lay_it_out(tmp_path, rows):
    book = book_of(
        path := tmp_path / "a.xlsx", Notes=[["Read me"]], Old=[["text"], ["x"]], Data=rows
    )
    book["Old"].sheet_state = "hidden"
    book.save(path)
    assert (prompts(path), prompts(path, sheet="old")) == (["a", "b"], ["x"])


def test_a_workbook_in_doubt_or_too_large_is_refused(cli, tmp_path, monkeypatch):
    book_of(
        path := tmp_path / "a.xlsx", Train=[["text"], ["a"]], Test=[["text", "label"], ["b", "no"]]
    )
    request = ["batch", "absent.gguf", "-i", path, "-o", tmp_path / "o.xlsx", *LABEL]
    cli(*request).refused(2, "--sheet", "Train, Test")
    both = ["--sheet", "Train", "--examples", f"{path}#Test", "--show-prompt"]
    assert "Spam? b" in cli("batch", BONSAI, *request[2:], *both).out
    cli(*request, "--sheet", "Dev").refused(2, "no sheet 'Dev'", "Train, Test")
    edit_part(path, "xl/worksheets/sheet2.xml", lambda x: x.replace(b'r="2"', b'r="99999999999"'))
    monkeypatch.setattr(workbook, "MAX_ROWS", 1000)
    cli(*request, "--sheet", "Test").refused(1, "limits of 1,000 rows")
    edit_part(path, "xl/worksheets/sheet1.xml", lambda xml: xml[:-40] + b" " * (2 << 20))
    cli(*request, "--sheet", "Train").refused(1, "damaged workbook")
    monkeypatch.setattr(workbook, "MAX_UNPACKED_BYTES", 1 << 20)
    cli(*request).refused(1, "would unpack to 2 MiB")


def test_what_an_output_cannot_hold_is_refused_before_any_row_is_run(cli, tmp_path, monkeypatch):
    (source := tmp_path / "a.csv").write_text("text\n" + "x" * 40_000)
    request = ["batch", BONSAI, "-i", source, *LABEL, "-o"]
    cli(*request, tmp_path / "o.xlsx").refused(1, "line 2", "32,767", ".csv")
    cli(*request, tmp_path / "o.xls").refused(2, ".xlsx")
    monkeypatch.setitem(sys.modules, "pyarrow.parquet", None)
    cli(*request, tmp_path / "o.parquet").refused(1, 'pip install ".[parquet]"')
    assert list(tmp_path.iterdir()) == [source]


def test_parquet_keeps_its_types_and_its_index(cli, tmp_path):
    frame = pd.DataFrame({"text": pd.Categorical(["a", "b"]), "tags": [[1], []]}, index=[7, 9])
    frame["at"], frame["x"] = pd.to_datetime([1, 2], utc=True), pd.array([0.1, 2], "float32")
    frame.to_parquet(source := tmp_path / "a.parquet")
    assert prompts(source, "{tags} {x}") == ["[1] 0.1", "[] 2.0"]
    cli("batch", BONSAI, "-i", source, "-o", target := tmp_path / "o.parquet", *LABEL)
    old, new = map(pyarrow.parquet.read_table, (source, target))
    assert new.select(old.column_names).equals(old)
    assert pd.read_parquet(target).index.tolist() == [7, 9]


@pytest.mark.parametrize(
    ("name", "data", "words"),
    [
        ("a.json", b'[{"text": "a"}, {"text": }]', "item 2 of"),
        ("a.json", b'[{"text": "a"} {"text": "b"}]', "should follow item 1"),
        ("a.json", b'[{"text": "a"}', "should follow item 1"),
        ("a.json", b'[{"text": "a"}] x', "more after its list"),
        ("a.json", b"[" * 100_000, "too deep"),
        ("a.json", b'["a"]', "must be a JSON object"),
        ("a.csv.gz", gzip.compress(b"text\n" * 999)[:-9], "is damaged"),
        ("a.csv.gz", b"text\na", "no .gz file"),
        ("a.csv.gz", gzip.compress(bytes(3 << 20)), "unpacks to over 500 times"),
        ("a.parquet", b"PAR1 and no more", "cannot be read as Parquet"),
        ("a.xls", b"\xd0\xcf\x11\xe0", "plain .xlsx"),
    ],
    ids=range(11),
)
def test_a_damaged_file_is_named(tmp_path, monkeypatch, name, data, words):
    monkeypatch.setattr(opening, "LARGE", 1 << 20)
    (tmp_path / name).write_bytes(data)
    with pytest.raises(RlxError, match=words):
        prompts(tmp_path / name)


def test_a_json_list_is_read_as_the_json_module_reads_it(monkeypatch):
    draw = random.Random(3)
    for _ in range(200):
        monkeypatch.setattr(json_file, "BLOCK", draw.randrange(1, 9))
        values = ["é],", 12345, None, {"a": [1.5e10, '"\\']}, []]
        items = [{"k": value} for value in draw.choices(values, k=draw.randrange(4))]
        data = json.dumps(items, indent=draw.choice([None, 1]), ensure_ascii=False).encode()
        assert list(json_file.list_items(io.BytesIO(data), "a")) == items


def test_a_folder_has_a_row_for_each_document(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    files = {"b.txt": b"\xef\xbb\xbfsecret\r\ntwo\r\n", "a/c.MD": b"# three", ".git/x.txt": b"no"}
    files |= {"d.pdf": pdf_of("First page", "Second"), "scan.pdf": pdf_of(""), "e.pdf": b"x"}
    for name, data in (files | {"f.txt": b"\xe9", "g.docx": b""}).items():
        (path := tmp_path / "docs" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)
    found = prompts("docs", "{folder}: {text}")
    assert found[:3] == ["a: # three", "docs: secret\ntwo", "docs: First page\n\nSecond"]
    assert [one.split()[2] for one in found[3:]] == ["cannot", "is", "has"]
    assert prompts("docs/a/c.MD") + prompts("docs/d.pdf") == ["# three", "First page\n\nSecond"]
    for target in ("o.csv", "o.jsonl"):
        ran = cli("batch", BONSAI, "-i", "docs", "-o", target, *LABEL)
        assert (ran.status, "first at docs/e.pdf" in ran.err, "g.docx" in ran.err) == (
            1,
            True,
            True,
        )
        assert "secret" not in (tmp_path / target).read_text()
    assert pd.read_csv("o.csv").path.tolist()[:2] == ["docs/a/c.MD", "docs/b.txt"]
    cli("batch", BONSAI, "-i", "docs/a", "-o", "docs/a/c.MD", "--overwrite").refused(1, "the input")
