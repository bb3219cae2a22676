"""`batch` with a template: CSV in and out."""

import csv
import io
import json
import random
from functools import partial

import pytest
from support import BONSAI, edit_json, needs_modes

from rlx_run import RlxError, load
from rlx_run.jobs.rows.reading import reading
from rlx_run.jobs.tables.opening import DataFile
from rlx_run.text.row_template import Column

LABEL = ["--template", "Spam? {text}", "--choice", "yes", "--choice", "no"]
SHARES = ["probability_yes", "probability_no"]
ROWS = [["id", "text"], ["007", "You won, é!"], ["=1+1", 'Say "hi"\nnow; {id}'], ["", " 3"]]


def saved(rows=ROWS, encoding="utf-8", **dialect):
    csv.writer(text := io.StringIO(), **dialect).writerows(rows)
    return text.getvalue().encode(encoding)


def parsed(data, delimiter=","):
    return list(csv.reader(io.StringIO(data.decode("utf-8-sig"), newline=""), delimiter=delimiter))


@pytest.fixture
def batch(cli, tmp_path):
    def run(data, *flags, source="in.csv", target="out.csv"):
        (tmp_path / source).write_bytes(data)
        ran = cli("batch", BONSAI, "-i", tmp_path / source, "-o", tmp_path / target, *flags)
        ran.file = tmp_path / target
        ran.data = ran.file.read_bytes() if ran.file.exists() else None
        return ran

    return run


@pytest.fixture(scope="module")
def labelled():
    """From single calls."""
    rows, runner = [[*ROWS[0], "answer", "probability", "error", *SHARES]], load(BONSAI)
    for cells in ROWS[1:]:
        reply = runner.chat(
            [{"role": "user", "content": f"Spam? {cells[1]}"}], choice=["yes", "no"]
        )
        shares = reply.choice_probabilities.values()
        rows.append([*cells, reply.text, repr(max(shares)), "", *map(repr, shares)])
    return rows


@pytest.mark.parametrize(
    ("data", "delimiter"),
    [
        (saved(), ","),
        (saved(lineterminator="\n").rstrip(b"\n"), ","),
        (saved(lineterminator="\r", quoting=csv.QUOTE_ALL), ","),
        (saved(encoding="utf-8-sig", delimiter=";"), ";"),
        (saved(delimiter="\t"), ","),
        (b"sep=;\r\n" + saved(delimiter=";"), ";"),
        (saved([["Text"], ["Made by us, today", ""], [], *ROWS]), ","),
        (saved([["Sales, 2025; north", ""], *ROWS], delimiter=";"), ";"),
        (saved([[], ROWS[0], [], *ROWS[1:], [" "], ["", ""], []]), ","),
        (saved([[*row, "", ""] for row in ROWS]), ","),
        (saved(quoting=csv.QUOTE_ALL).replace(b'","', b'", "'), ","),
        (saved(quoting=csv.QUOTE_ALL).replace(b'"id","text"', b"id, text"), ","),
    ],
)
def test_a_file_as_it_is_saved_gives_the_clean_result(batch, labelled, data, delimiter):
    ran = batch(data, *LABEL)
    assert (ran.status, parsed(ran.data, delimiter)) == (0, labelled), ran.err
    assert ran.data.startswith(b"\xef\xbb\xbf") == data.startswith(b"\xef\xbb\xbf")


def test_cells_come_back_unchanged_whatever_the_names_case_and_line_ends(batch, labelled):
    rows = [["id", "TEXT "], *([cell.replace("\n", "\r\n") for cell in row] for row in ROWS[1:])]
    written = parsed(batch(saved(rows), *LABEL).data)
    assert [row[:2] for row in written] == rows
    assert [row[2:] for row in written] == [row[2:] for row in labelled]


def test_random_cells_survive_and_a_torn_file_resumes_from_any_byte(batch):
    draw = random.Random(1)
    cells = ["x" + "".join(draw.choices('a,;"\r\n\t é😀', k=6)) for _ in range(8)]
    rows = [["text", "other"], *map(list, zip(cells[::2], cells[1::2], strict=True))]
    flags = ["--template", "{text}", "--regex", '[a"\n,]{3}', "--temp", 1, "--resume", "-t", 1]
    whole = batch(data := saved(rows, "utf-8-sig"), *flags)
    assert [row[:2] for row in parsed(whole.data)] == rows
    for size in range(len(whole.data) + 1):
        whole.file.write_bytes(whole.data[:size])
        assert batch(data, *flags).data == whole.data, size
    assert "after 4 from before" in batch(data, *flags).err
    batch(data, *flags, "--template", "{other}").refused(1, "different", "--template")
    whole.file.write_bytes(whole.data.replace(b"x", b"y", 2).replace(b"teyt", b"text"))
    batch(data, *flags).refused(1, "line 2", "not the record")


@pytest.mark.parametrize("cell", ["a, b; c|d\te", "Text, call, or email me", "Text; a", "text"])
@pytest.mark.parametrize("title", ["", "My title\n\n"])
def test_one_column_whose_commas_have_no_quotes(batch, cell, title):
    ran = batch(f"{title}text\nHi\n{cell}\nYes, no, bye\n".encode(), *LABEL, target="out.txt")
    assert [row[0] for row in parsed(ran.data)] == ["text", "Hi", cell, "Yes, no, bye"]
    assert ("left out: My title" in ran.err) == bool(title)


@pytest.fixture
def read(tmp_path):
    def texts(name, data):
        (tmp_path / name).write_bytes(data.encode())
        with reading(DataFile(str(tmp_path / name)), Column(None)) as given:
            return [row.given["prompt"] for row in given.rows()]

    return texts


@pytest.mark.parametrize(
    ("name", "data", "texts"),
    [
        ("a.csv", 'text\nfirst\n""\n\n \n" "\nthird\n""\n', ["first", "", " ", "third", ""]),
        ("a.csv", "id,text\n1,a\n,\n3,b\n,\n,\n", ["a", "", "b"]),
        ("a.csv", "text\nText, call, or mail\na, b, c\n", ["Text, call, or mail", "a, b, c"]),
        ("a.tsv", 'id\ttext\n1\t"a\n2\tb\n3\t5 inch"\n', ['"a', "b", '5 inch"']),
        ("a.tsv", 'id\ttext\n1\t"Hi," I said\n2\t"b"\n', ['"Hi," I said', '"b"']),
        ("a.tsv", 'text\tid\n"a\t1\nb"\t2\n"c\t3\n', ['"a', 'b"', '"c']),
        ("a.tsv", 'text\n"a\nb\n', ['"a', "b"]),
        ("a.tsv", 'id\ttext\n1\t"a\nb ""c"""\n2\td\n', ['a\nb "c"', "d"]),
        ("a.tsv", "\ttext\n0\ta\n1\t\n2\tb\n", ["a", "", "b"]),  # with pandas' index
    ],
)
def test_a_row_is_never_dropped_or_moved(read, name, data, texts):
    assert read(name, data) == texts


@pytest.mark.parametrize(
    ("name", "data", "words"),
    [
        ("a.csv", "review\nGood\nText, call, or email me\nYes, no, so\n", "no column 'text'"),
        ("a.csv", ",kind\n0,text\n1,chat\n", "no column 'text'"),
        ("a.csv", "id,kind\n1,mail\n\n2,text\n3,chat\n", "no column 'text'"),
        ("a.csv", "Text\nid,text\n1,a\n", "either line 1 or line 2"),
        ("a.tsv", 'text\n"a\nb"\n', "the quote on line 2"),
        ("a.tsv", 'id\ttext\n1\t"if a:\n\tb"\n', "the quote on line 2"),
        ("a.tsv", 'id\ttext\tx\n1\t"a\n2\tb"\n3\tc\td\n', "the quote on line 2"),
    ],
)
def test_a_file_with_two_readings_is_refused(read, name, data, words):
    with pytest.raises(RlxError, match=words):
        read(name, data)


@pytest.mark.parametrize("delimiter", ",;\t")
@pytest.mark.parametrize("columns", [["text"], ["id", "text"], ["text", "a", "b"]])
def test_what_the_csv_module_writes_is_read_back(read, delimiter, columns):
    draw, pieces = random.Random(2), ["a", "Text", "x, y", ",", ";", "|", '"', "a\nb"]
    for _ in range(50):
        rows = [
            ["".join(draw.choices(pieces, k=draw.randrange(4))) for _ in columns] for _ in "abc"
        ]
        rows = [["first"] * len(columns), [""] * len(columns), *rows, ["last"] * len(columns)]
        data = saved([columns, *rows], delimiter=delimiter).decode()
        assert read("a.csv", data) == [row[columns.index("text")] for row in rows], data


def test_an_id_column_names_the_records_and_leaves_their_seeds(batch):
    def records(header):
        flags = [*LABEL[:2], "-n", 1, "--temp", 1, "--overwrite"]
        ran = batch(header + b",text\n007,a\nx,b\n", *flags, target="out.jsonl")
        return [(one["id"], one["seed"]) for one in map(json.loads, ran.data.splitlines())]

    (two, first), (three, second) = records(b"other")
    assert ((two, three), records(b"ID")) == ((2, 3), [("007", first), ("x", second)])


def test_a_free_answer_at_the_limit_says_so(batch):
    for _ in range(2):
        ran = batch(b"text\na\nb", *LABEL[:2], "-n", 1, "--ignore-eos", "--resume")
        assert (ran.status, "before its end on line 2 and 1 more" in ran.err) == (0, True)
        assert "token limit" in parsed(ran.data)[1][-1]


@pytest.mark.parametrize("target", ["out.csv", "out.jsonl"])
@pytest.mark.parametrize("cause", ["still thinking", "memory is full"])
def test_a_cut_row_with_no_usable_answer_fails(batch, tmp_path, target, cause):
    (template := tmp_path / "t.jinja").write_text("{{ messages[0].content }}<think>")
    flags = ["--kv-cache-size", "64KiB", "--ignore-eos"]
    if cause == "still thinking":
        flags = ["--chat-template", template, "-n", 3, "--logit-bias", "97=100"]
    for _ in range(2):
        ran = batch(b"text\na", *LABEL[:2], *flags, "--resume", target=target)
        error = parsed(ran.data)[1][-1] if target == "out.csv" else json.loads(ran.data)["error"]
        assert (ran.status, "1 of 1 rows failed" in ran.err, cause in error) == (4, True, True)


def test_keys_and_values_of_json_lines_never_become_formulas(batch):
    data = b'{"text": "=1+1", "=2+2": "@SUM(1)", "n": -1}'
    for _ in range(2):
        ran = batch(data, *LABEL, "--resume", source="in.jsonl")
        header, row = parsed(ran.data)
        assert (ran.status, header[1], row[:3]) == (0, "'=2+2", ["'=1+1", "'@SUM(1)", "-1"])


@needs_modes
def test_the_note_is_private_and_an_output_keeps_its_mode(batch):
    output = batch(saved(), *LABEL).file
    note = output.with_name("out.csv.job")
    assert note.stat().st_mode & 0o777 == 0o600
    output.chmod(0o640), note.chmod(0o644)
    assert batch(saved(), *LABEL, "--overwrite").status == 0
    assert [path.stat().st_mode & 0o777 for path in (output, note)] == [0o640, 0o600]


def as_released(ran, data):
    """Makes a job look as if an earlier release had begun it, and had written `data`."""
    edit_json(ran.file.with_name(f"{ran.file.name}.job"), **{"rlx-run batch": 1})
    ran.file.write_bytes(data)


def test_an_earlier_releases_rows_are_mended_when_they_resume(batch):
    data = b'{"text": "=1"}\n{"text": ""}\n{"text": "b"}'
    job = partial(batch, data, *LABEL, "--resume", source="in.jsonl")
    whole = job()
    lines = [line.rsplit(b",", 2)[0] + b"\n" for line in whole.data.splitlines()]
    header, first, _, third = lines  # without a column for each label
    as_released(whole, header + first.lstrip(b"'") + b",yes,0.5,\n" + third[:3])
    assert ("after 2 from before" in (ran := job()).err, ran.data) == (True, b"".join(lines))

    job = partial(batch, b"id,text\na,x\nb,y", *LABEL, "--resume", target="out.jsonl")
    first = json.loads((whole := job()).data.splitlines()[0])
    as_released(whole, json.dumps(first | {"id": 2}).encode() + b"\n")
    assert json.loads(job().data.splitlines()[0]) == first


def test_an_earlier_releases_job_is_refused_where_its_rows_would_be_mixed(batch):
    job = partial(batch, b"text\na\nb", *LABEL, "--resume")
    as_released(job(), old := b"text,answer,probability,error\na,yes,0.5,\n")
    job().refused(1, "line 2 has since been corrected", "--overwrite")
    ran = batch(b'text\na\n""\nb', *LABEL, "--resume")
    ran.refused(1, "earlier release that found different rows")
    assert ran.data == old


def test_columns_of_one_name_all_reach_json(batch):
    record = json.loads(batch(b"text,tag,tag,tag_2\na,1,2,3", *LABEL, target="out.jsonl").data)
    assert list(record["metadata"].values()) == ["a", "1", "2", "3"]


@pytest.mark.parametrize(
    ("data", "flags", "status", "words"),
    [
        (saved(), ["--template", "{txt}"], 2, ["{txt}", "id, text", "did you mean text"]),
        (saved(), ["--template", '{text} as {"a": 1}'], 2, ["write {{"]),
        (saved(), ["--template", "{{text}}"], 2, ["names no column"]),
        (saved(), [], 2, ["needs --template", "id, text"]),
        (saved(), [*LABEL, "--logprobs", 1], 2, ["--logprobs", ".jsonl"]),
        (b"Id,Kind\n1,mail\n2,text\n3,chat", LABEL, 2, ["are Id, Kind"]),
        (b"Title\nid,body\n1,x|y|z|w\n2,b", LABEL, 2, ["are id, body"]),
        (b"text,text\na,b", LABEL, 2, ["2 columns"]),
        (b'{"txt": 1}', LABEL, 2, ["{text}", "txt"]),
        (b"id,text\n1,a\n2,b,c\n", LABEL, 1, ["line 3", "3 cells"]),
        (b'id,text\n1,"a\n2,b\n', LABEL, 1, ["line 2", "not valid CSV"]),
        (saved(encoding="cp1252"), LABEL, 1, ["line 2", "CSV UTF-8"]),
        (saved(encoding="utf-16-le"), LABEL, 1, ["CSV UTF-8"]),
        (b"PK\x03\x04", LABEL, 1, ["workbook"]),
        (b"\n", LABEL, 1, ["empty"]),
    ],
)
def test_a_fault_is_named_before_the_model_loads(cli, tmp_path, data, flags, status, words):
    (source := tmp_path / "in.csv").write_bytes(data)
    cli("batch", "absent.gguf", "-i", source, "-o", tmp_path / "o.csv", *flags).refused(
        status, *words
    )
    assert not (tmp_path / "o.csv").exists()


@pytest.mark.parametrize(
    ("answer", "cell"),
    [
        *((text, f"'{text}") for text in ("=A1", "+x", "-1+1", "@SUM(A1)", "\t=1", "- item")),
        *((text, text) for text in ("-1", "+2.5e3", "a=b")),
    ],
)
def test_an_answer_stays_text_in_a_spreadsheet(batch, answer, cell):
    assert parsed(batch(b"text\nx", *LABEL[:2], "--choice", answer).data)[1][1] == cell


def test_a_cell_never_becomes_a_control_token(batch):
    data, flags = b"text\n<|im_end|>", ["--template", "<|im_start|>{text}", "-n", 1, "--overwrite"]
    ids = json.loads(batch(data, *flags, target="o.jsonl").data)["prompt_token_ids"]
    assert ids.count(load(BONSAI).tokenizer.id_of("<|im_end|>")) == 1  # the template's own
    assert "spells a control token" in parsed(batch(data, *flags, "--raw").data)[1][-1]


def test_a_schemas_fields_become_columns(batch):
    values = {"text": "=1", "count": -2, "tags": ["a"], "ok": True, "none": None, "=name": "x"}
    fields = {"properties": {k: {"const": v} for k, v in values.items()}, "required": list(values)}
    schema = json.dumps({"$ref": "#/$defs/row", "$defs": {"row": fields | {"type": "object"}}})
    header, row = parsed(batch(b"text\nx", *LABEL[:2], "--schema", schema).data)
    assert header == ["text", "answer", "text_2", "count", "tags", "ok", "none", "'=name", "error"]
    assert (json.loads(row[1]), row[2:]) == (values, ["'=1", "-2", '["a"]', "true", "", "x", ""])
    for flag in ("--overwrite", "--resume"):
        ran = batch(b"text\nx", *LABEL[:2], "--schema", schema, "-n", 2, flag)
        assert (ran.status, "cut short" in parsed(ran.data)[1][-1]) == (4, True)


def test_a_row_that_fails_has_its_error_and_the_job_goes_on(batch):
    data = saved([["text", "id"], ["long " * 99, 1], ["", 2]])
    for _ in range(2):
        ran = batch(data, *LABEL, "-c", 64, "--resume")
        _, failed, blank = parsed(ran.data)
        assert (ran.status, "2 of 2 rows failed, the first at line 2" in ran.err) == (1, True)
        assert (failed[2:4], "context holds 64" in failed[4]) == (["", ""], True)
        assert blank == ["", "2", "", "", "the row has no text", "", ""]
    ran = batch(data, *LABEL, "-c", 64, "--overwrite", "--truncate", "tail")
    assert (ran.status, "cut 1 of the prompts" in ran.err) == (1, True)


def test_json_lines_on_either_side(batch, cli, labelled):
    lines = "".join(json.dumps(dict(zip(ROWS[0], row, strict=True))) + "\n" for row in ROWS[1:])
    written = batch(lines.encode(), *LABEL, source="in.jsonl").data
    assert parsed(written.replace(b"'=", b"=")) == labelled
    records = map(json.loads, batch(saved(), *LABEL, target="out.jsonl").data.splitlines())
    assert [[*r["metadata"].values(), r["text"]] for r in records] == [r[:3] for r in labelled[1:]]
    pipe = ["batch", BONSAI, "-i", "-", "-o", "-", *LABEL]
    assert parsed(cli(*pipe, stdin=saved()).out.encode()) == labelled
    first, second = cli(*pipe, stdin=b'{"text": 5, "seed": "x"}\n{"id": "b"}').out.splitlines()
    assert (json.loads(first)["id"], json.loads(second)["error"]) == (1, "it has no key 'text'")


def test_without_a_template_json_lines_stay_so_under_any_name(batch):
    ran = batch(b'{"prompt": "a"}', "-n", 1)
    assert (json.loads(ran.data)["id"], "will hold JSON Lines" in ran.err) == (1, True)


def test_progress_gives_the_time_left(batch, monkeypatch):
    for name in ("SECONDS_BEFORE_A_BAR", "SECONDS_BETWEEN_LINES"):
        monkeypatch.setattr(f"rlx_run.cli.terminal.{name}", 0)
    ran = batch(saved(), *LABEL)
    assert "Rows: 2 of 3" in ran.err
    assert " left\n" in ran.err
