"""What pictures cost the server, and the flags that set it up for them."""

import asyncio
import base64
import io

import pytest
from fastapi.testclient import TestClient
from served import serving
from starlette.exceptions import HTTPException
from support import BONSAI
from support.app import app_for
from support.seeing import picture, write_seeing_folder

from rlx_run import load
from rlx_run.checkpoint.hub import fetch
from rlx_run.errors import RlxError
from rlx_run.options.commands import ServerOptions
from rlx_run.options.loading import ModelOptions
from rlx_run.server import response_store
from rlx_run.server.body_size import BodySize
from rlx_run.server.models.entry import entry_for
from rlx_run.server.models.flags import Setup
from rlx_run.server.models.residency import Hold, Residency


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    return write_seeing_folder(tmp_path_factory.mktemp("seeing"), "qwen35")


def asking():
    picture(90, 90).save(saved := io.BytesIO(), "PNG")
    images = [base64.b64encode(saved.getvalue()).decode()]
    return {"prompt": "what?", "images": images, "stream": False, "options": {"num_predict": 1}}


def test_image_tokens_reach_a_request(weights):
    runner, asked = load(weights, threads=1), {"images": [picture(90, 90)], "max_tokens": 1}
    few, usual = (runner.chat("what?", image_tokens=n, **asked) for n in (9, None))
    with serving("-w", weights, "--image-tokens", 9, "--threads", 1) as server:
        count = server.call("/api/generate", asking()).json["prompt_eval_count"]
    assert count == len(few.prompt_token_ids) < len(usual.prompt_token_ids)


def test_a_wrong_mmproj_is_refused_at_the_start(cli):
    cli("serve", "-w", BONSAI, "--mmproj", BONSAI, "--port", 0).refused(1, "no mmproj file")


def test_a_request_downloads_no_encoder(monkeypatch):
    allowed = []

    def record(repo, revision, selector, progress, check, may_download):
        allowed.append(may_download)
        raise RlxError(f"{repo} is not downloaded")

    monkeypatch.setattr(fetch, "fetch", record)
    app, _ = app_for(BONSAI, ServerOptions(), mmproj="owner/encoder", threads=1)
    reply = TestClient(app, "http://localhost").post("/api/generate", json=asking())
    assert (reply.status_code, reply.json()) == (400, {"error": "owner/encoder is not downloaded"})
    assert set(allowed) == {False}


def test_an_encoder_takes_its_room_with_the_first_picture(weights):
    seeing, other = (
        entry_for(x.name, Setup(ModelOptions(weights=x), {})) for x in (weights, BONSAI)
    )
    assert (seeing.sees, other.sees) == (True, False)

    async def loaded_after(residency, hold):
        await residency.acquire(hold)
        residency.release(hold)
        return {entry.name for entry, _ in residency.loaded()}

    async def check(residency):
        await loaded_after(residency, Hold(other))
        assert await loaded_after(residency, Hold(seeing)) == {other.name, seeing.name}
        assert await loaded_after(residency, Hold(seeing, encoder_bytes=400_000_000)) == {
            seeing.name
        }

    with Residency(1, max_memory_gb=0.5) as residency:
        asyncio.run(check(residency))


def test_stored_responses_share_their_pictures_within_the_limit(monkeypatch):
    monkeypatch.setattr(response_store, "MOST_BYTES", 250_000)
    store = response_store.ResponseStore()

    def add(name, *letters):
        pictures = [{"type": "input_image", "data": letter * 100_000} for letter in letters]
        messages = [{"role": "user", "content": [*pictures, "text"]}]
        store.add("key", messages, {"id": name, "output": []})
        assert store.find("key", name).conversation() == messages

    for number in range(10):
        add(str(number), "a", "b", "a")
    assert store.find("key", "0").pictures[1] is store.find("key", "9").pictures[1]
    add("next", "c")
    add("last", "d")
    assert store.find("key", "next").pictures == ["c" * 100_000]
    with pytest.raises(HTTPException, match="not stored"):
        store.find("key", "9")


def test_even_a_body_of_pictures_has_a_limit():
    with pytest.raises(HTTPException, match=r"413.*64 MiB"):
        BodySize("/api/chat").check((64 << 20) + 1)
