"""`embed` and `rerank` on files, and their routes."""

import base64
import itertools
import json
import math
import random
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import openai
import pytest
from random_models import SMALL, write_model
from served import serving
from support import BONSAI, CROSS_ENCODER, needs_modes
from support.documents import pdf_of

from rlx_run import load
from rlx_run.jobs import embed
from rlx_run.text.passages import passages

TEXTS = [f"text {n} " + "ab " * (n % 7) for n in range(60)]
LONG = "a " * 600


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("encoder") / "e.gguf", "Q8_0", SMALL["bert"])


@pytest.fixture(scope="module")
def vectors(model):
    return load(model).embed(TEXTS)


@pytest.fixture
def lines(tmp_path):
    (tmp_path / "in.txt").write_text("\n".join(TEXTS))
    return tmp_path / "in.txt"


def test_arguments(cli, model, vectors):
    expected = {
        "embeddings": vectors[:2].tolist(),
        "tokens": sum(len(load(model).tokenizer.encode(t)) + 2 for t in TEXTS[:2]),
    }
    assert cli("embed", "-w", model, *TEXTS[:2], "--json").json == expected
    assert cli("embed", model, "--truncate", *TEXTS[:2], "--json").json == expected
    assert cli("embed", model, "--json", stdin="\n".join(TEXTS[:2]).encode()).json == expected
    assert json.loads(cli("embed", model, TEXTS[0]).out) == vectors[0].tolist()
    cli("embed", model, "x", LONG).refused(1, "index 1 has 602 tokens", "takes 512", "--truncate")
    cli("embed", model, "x", "--dimensions", 999).refused(2, "have 256")
    cli("embed", model, "x", "-i", "f").refused(2, "--input")
    cli("embed", model).refused(2, "no text")


@pytest.mark.parametrize(
    ("name", "content", "flags"),
    [
        ("in.txt", "\ufeff" + "\r\n".join(TEXTS) + "\r\n\r\n", []),
        ("in.txt", "\n \n".join(TEXTS), []),
        ("in.txt", "\r".join(TEXTS), []),
        ("piped", "".join(json.dumps({"text": text}) + "\n" for text in TEXTS), []),
        ("in.csv", "text,n\n" + "".join(f"{text},1\n" for text in TEXTS) + ",\n,\n", []),
        ("IN.CSV", "n;Body\n" + "".join(f"1;{text}\n" for text in TEXTS), ["--column", "body"]),
        ("in.jsonl", "".join(json.dumps({"text": text}) + "\n" for text in TEXTS), []),
    ],
    ids=["crlf", "blank lines", "cr", "jsonl with no suffix", "padding", "csv", "jsonl"],
)
def test_a_file_gives_the_vectors_of_its_texts(cli, model, vectors, tmp_path, name, content, flags):
    (tmp_path / name).write_bytes(content.encode())
    job = ["embed", model, "-i", tmp_path / name, *flags, "-o"]
    assert ("blank lines" in cli(*job, tmp_path / "v.npy").err) == ("\n \n" in content)
    assert np.array_equal(np.load(tmp_path / "v.npy"), vectors)
    assert cli(*job, tmp_path / "v.jsonl").status == 0
    assert (written := (tmp_path / "v.jsonl").read_text()) == cli(*job, "-").out
    assert [json.loads(line)["embedding"] for line in written.splitlines()] == vectors.tolist()
    assert {path.name for path in tmp_path.iterdir()} == {name, "v.npy", "v.jsonl"}


def test_a_tables_rows_keep_their_ids_and_their_places(cli, model):
    ran = cli("embed", model, "--column", "text", "-o", "-", stdin=b"id,text\n1,cat\n,\n2,dog\n")
    records = [*map(json.loads, ran.out.splitlines())]
    assert [(one["id"], one["line"]) for one in records] == [("1", 2), ("", 3), ("2", 4)]
    assert [one["embedding"] for one in records] == load(model).embed(["cat", "", "dog"]).tolist()
    assert "empty on line 3" in ran.err


@needs_modes
def test_unfinished_vectors_are_private_and_an_output_keeps_its_mode(
    cli, model, lines, monkeypatch
):
    def spied(*arguments):
        modes.extend(path.stat().st_mode & 0o777 for path in lines.parent.glob("*.partial*"))
        return records(*arguments)

    modes, records = [], embed.records
    monkeypatch.setattr(embed, "records", spied)
    (output := lines.with_name("v.npy")).touch(0o640)
    assert cli("embed", model, "-i", lines, "-o", output, "--overwrite").status == 0
    assert (modes, output.stat().st_mode & 0o777) == ([0o600, 0o600], 0o640)


def test_a_bad_job_writes_nothing(cli, model, lines, tmp_path):
    job = ["embed", model, "-i", lines, "-o", tmp_path / "v.npy"]
    cli(*job, "--column", "body").refused(2, "no column 'body'")
    cli(*job[:-1], tmp_path / "v.csv").refused(2, ".npy")
    cli("embed", model, *job[-2:]).refused(2, "no text")
    lines.write_text("\n".join([*TEXTS, LONG]))
    cli(*job).refused(1, "line 61 has 602 tokens", "takes 512")
    assert list(tmp_path.iterdir()) == [lines]
    assert "cut 1 of" in cli(*job, "--truncate").err
    cli(*job, "--truncate").refused(1, "--overwrite")


def test_a_stopped_job_resumes(cli, model, vectors, lines, tmp_path, monkeypatch):
    def interrupted(*arguments):
        yield from list(records(*arguments))[:25]
        raise KeyboardInterrupt

    records, job = embed.records, ["embed", model, "-i", lines, "-o", output := tmp_path / "v.npy"]
    with monkeypatch.context() as patch:
        patch.setattr(embed, "records", interrupted)
        assert (cli(*job).status, output.exists()) == (130, False)
    with (tmp_path / "v.npy.partial").open("a") as file:
        file.write('{"id": 26, "val')
    cli(*job).refused(1, "--resume")
    cli(*job, "--resume", "--dimensions", 3).refused(1, "different set of options")
    assert "after 25 from before" in cli(*job, "--resume").err
    assert np.array_equal(np.load(output), vectors)


def test_rerank(cli, download, tmp_path):
    documents, query = (
        ["Berlin is big.", "Paris is the\ncapital of France."],
        "What is the capital of France?",
    )
    job = ["rerank", download(CROSS_ENCODER), "--query", query]
    results = cli(*job, *documents, "--json").json["results"]
    assert results == load(CROSS_ENCODER).rerank(query, documents)
    assert (
        cli(*job, *documents, "--top", 1).out
        == f"{results[0]['relevance_score']:.4f}\t1\tParis is the capital of France.\n"
    )
    assert cli(*job, "-o", tmp_path / "s.npy", stdin=documents[0].encode()).status == 0
    assert np.load(tmp_path / "s.npy").tolist() == [results[1]["relevance_score"]]
    cli(*job[:2], "x").refused(2, "--query")


@pytest.fixture(scope="module")
def server(model, download):
    with serving(
        "-w",
        BONSAI,
        "--embedding-weights",
        model,
        "--rerank-weights",
        download(CROSS_ENCODER),
        "--only-named",
    ) as served:
        yield served


def test_openais_client_gets_the_same_bits(server, model, vectors):
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none")
    names = [one.id for one in client.models.list()]
    assert len(names) == 3

    def embedded(given, **fields):
        return [
            one.embedding
            for one in client.embeddings.create(model=names[1], input=given, **fields).data
        ]

    assert embedded(TEXTS) == embedded(TEXTS, encoding_format="float") == vectors.tolist()
    ids = load(model).tokenizer.encode(TEXTS[3])
    assert embedded(TEXTS[3]) == embedded([[2, *ids, 3]]) == vectors[3:4].tolist()
    assert math.hypot(*embedded("x", dimensions=7)[0]) == pytest.approx(1)
    raw = server.call("/v1/embeddings", {"input": TEXTS[0], "encoding_format": "base64"}).json
    assert base64.b64decode(raw["data"][0]["embedding"]) == vectors[0].tobytes()


def test_three_models_take_turns_on_one_pool(server, vectors):
    requests = [
        (
            "/v1/completions",
            {"prompt": "x", "max_tokens": 200, "ignore_eos": True, "temperature": 0},
        )
    ]
    requests += [
        ("/v1/embeddings", {"input": TEXTS}),
        ("/v1/rerank", {"query": "q", "documents": TEXTS}),
    ]

    def ask(request):
        answer = server.call(*request).json
        return answer.get("choices") or answer.get("data") or answer["results"]

    with ThreadPoolExecutor(9) as pool:
        assert list(pool.map(ask, requests * 3)) == list(map(ask, requests)) * 3


def test_the_rerank_route(server):
    body = {
        "query": "cats",
        "documents": ["dogs", {"text": "cats"}, "x"],
        "top_n": 2,
        "return_documents": True,
    }
    expected = load(CROSS_ENCODER).rerank("cats", ["dogs", "cats", "x"])
    first, _ = server.call("/v1/rerank", body).json["results"]
    assert first == expected[0] | {"index": 1, "document": {"text": "cats"}}


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({"input": []}, "0 items"),
        ({"input": ["x"] * 2049}, "2,049"),
        ({"input": ["x", LONG]}, "index 1 has 602 tokens"),
        ({"input": ["a", None]}, "input.1"),
        ({"input": [2, -1, 3]}, "out of range"),
        ({"input": [5], "model": "text-embedding-3-small"}, "check_embedding_ctx_length"),
        ({"input": "x", "dimensions": 999}, "dimensions is 999"),
        ({"input": "x", "prompt_name": "query"}, "prompt_name"),
        ({"input": "\ud800"}, "UTF-8"),
        ({"input": "x", "task": "code"}, "task"),
    ],
)
def test_a_bad_request_is_refused(server, body, cause):
    answer = server.call("/v1/embeddings", body)
    assert (answer.status, cause in answer.json["error"]["message"]) == (400, True), answer.text


def test_a_second_model_takes_the_flags_of_its_alias(model, tmp_path):
    (settings := tmp_path / "s.toml").write_text(f"[models.e]\nweights = '{model}'\nmax_seq = 9")
    with serving("-w", BONSAI, "--embedding-weights", "e", "--settings", settings) as server:
        assert "takes 9" in server.call("/v1/embeddings", {"input": LONG}).text
        before = server.metrics()["prompt_tokens_total"]
        server.call("/v1/embeddings", {"input": "a b"})
        assert server.metrics()["prompt_tokens_total"] == before + 4


def test_an_embedder_alone_serves_langchain(model, vectors):
    langchain = pytest.importorskip("langchain_openai", reason="needs the clients extra")
    with serving("-w", model, "--api-key", "key") as server:
        assert server.call("/v1/embeddings", {"input": "x"}).status == 401
        embeddings = langchain.OpenAIEmbeddings(
            base_url=f"{server.url}/v1", api_key="key", check_embedding_ctx_length=False
        )
        assert embeddings.embed_documents(TEXTS) == vectors.tolist()
        assert embeddings.embed_query(TEXTS[0]) == vectors[0].tolist()
        key = {"Authorization": "Bearer key"}
        cut = server.call("/v1/embeddings", {"input": LONG, "truncate": True}, **key)
        assert (cut.status, "cut 1" in cut.headers["Rlx-Warning"]) == (200, True)
        assert "/v1/embeddings" in server.call("/v1/completions", {"prompt": "x"}, **key).text
        assert (
            "--rerank-weights"
            in server.call("/v1/rerank", {"query": "", "documents": [""]}, **key).text
        )


def test_coheres_clients_get_the_librarys_scores(download):
    cohere = pytest.importorskip("cohere", reason="needs the clients extra")
    weights, texts = download(CROSS_ENCODER), ["tax law", "cats purr and sleep", LONG * 3]
    runner = load(weights)
    expected = runner.rerank("pets", texts, truncate=True)

    def scores(reply):
        return [{"index": r.index, "relevance_score": r.relevance_score} for r in reply.results]

    with serving("--rerank-weights", weights, "--truncate") as server:
        old, new = (one("none", base_url=server.url) for one in (cohere.Client, cohere.ClientV2))
        request = {"model": "rerank-v3.5", "query": "pets", "documents": texts}
        assert scores(new.rerank(**request, top_n=2, priority=1)) == expected[:2]
        cut = new.rerank(**request | {"documents": texts[:1]}, max_tokens_per_doc=1)
        assert scores(cut) == runner.rerank("pets", ["tax"])
        objects = [{"id": "7", "body": text} for text in texts]
        reply = old.rerank(**request | {"documents": objects}, rank_fields=["body"])
        assert scores(reply) == server.call("/rerank", request).json["results"] == expected
        assert server.call("/rerank", request | {"truncate": False}).status == 400


@pytest.mark.parametrize("seed", range(30))
def test_passages_fit_and_leave_out_only_white_space(seed):
    draw = random.Random(seed)
    pieces = ["word", " ", ". ", "\n", "\n\n", "x" * 70, "\u732b", "\t"]
    text, most = "".join(draw.choices(pieces, k=draw.randrange(900))), draw.choice([1, 40, 700])
    spans = list(passages(text, lambda part: len(part) <= most))
    assert all(0 < end - start <= most for start, end in spans)
    assert all(before[1] <= after[0] for before, after in itertools.pairwise(spans))
    assert "".join("".join(text[a:b] for a, b in spans).split()) == "".join(text.split())


def test_a_passage_ends_with_a_paragraph_or_else_a_sentence():
    text = "One two three. Four five.\n\nSix seven. Eight nine ten. Eleven twelve thirteen."
    found = [text[a:b] for a, b in passages(text, lambda part: len(part) <= 40)]
    assert found == ["One two three. Four five.", "Six seven. Eight nine ten.", text[-23:]]


def test_chunks_have_their_sources_and_offsets(cli, model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (folder := tmp_path / "docs").mkdir()
    (folder / "a.md").write_bytes(("\r\n\r\n".join(TEXTS * 3) + " the very end").encode())
    (folder / "b.pdf").write_bytes(pdf_of("From a PDF"))
    (folder / "scan.pdf").write_bytes(pdf_of(""))
    cli("embed", model, "-i", "docs", "-o", "v.npy").refused(1, "a.md has", "--chunk")
    ran = cli("embed", model, "-i", "docs", "-o", "v.npy", "--chunk")
    assert (ran.status, "scan.pdf is left out" in ran.err) == (0, True)
    found = list(map(json.loads, (tmp_path / "v.sources.jsonl").read_text().splitlines()))
    texts = [x.get("text") or Path(x["source"]).read_text()[x["start"] : x["end"]] for x in found]
    assert (len(texts) > 3, texts[-2][-12:], texts[-1]) == (True, "the very end", "From a PDF")
    assert np.array_equal(np.load("v.npy"), load(model).embed(texts))
    assert load(model).passages((folder / "a.md").read_text()) == texts[:-1]
    printed = cli("embed", model, "-i", "docs", "--chunk", "--json").json
    assert printed["embeddings"] == np.load("v.npy").tolist()
    assert [one["end"] for one in printed["passages"]] == [one["end"] for one in found]
    cli("embed", model, "-i", "-", "-o", "v.npy", "--overwrite", stdin=b"x")
    assert not (tmp_path / "v.sources.jsonl").exists()
    given = cli("embed", model, "x", LONG, "--chunk", "--json").json["passages"]
    assert [one["source"] for one in given] == [0, 1, 1]
