"""Pictures on the chat page, in Chromium."""

import base64
import io

import pytest
from PIL import Image
from support import BONSAI
from support.seeing import picture, write_seeing_folder
from support.server import in_this_process

playwright = pytest.importorskip("playwright.sync_api", reason="needs the clients extra")
expect = playwright.expect
GIVE = """([kind, data]) => {
  const files = new DataTransfer();
  files.items.add(new File([Uint8Array.from(atob(data), (x) => x.charCodeAt())], "a.png", { type: "image/png" }));
  const options = { clipboardData: files, dataTransfer: files, bubbles: true, cancelable: true };
  document.activeElement.dispatchEvent(new (kind === "paste" ? ClipboardEvent : DragEvent)(kind, options));
}"""  # noqa: E501
COUNT_KEPT = """() => new Promise((resolve) => (indexedDB.open("rlx-run.v1").onsuccess = ({ target }) => {
  const counting = target.result.transaction("pictures").objectStore("pictures").count();
  counting.onsuccess = () => resolve(counting.result);
}))"""  # noqa: E501


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    weights = write_seeing_folder(tmp_path_factory.mktemp("seeing"), "qwen35")
    with in_this_process(weights, {"max_tokens": 8, "seed": 1}, threads=1) as served:
        yield served


@pytest.fixture
def page(browser):
    with browser.new_context(viewport={"width": 375, "height": 667}) as context:
        page, errors = context.new_page(), []
        page.on("pageerror", lambda error: errors.append(error))
        yield page
        assert page.evaluate("document.documentElement.scrollWidth") <= 375
    assert errors == []


def saved(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def give(page, kind, data):
    page.evaluate(GIVE, [kind, base64.b64encode(data).decode()])


def sent_by(page, button):
    """The pictures of the request, once it is answered."""
    with page.expect_request("**/completions") as sent:
        page.get_by_role("button", name=button).click()
    expect(page.get_by_role("button", name="Send")).to_be_enabled()
    parts = (part for one in sent.value.post_data_json["messages"] for part in one["content"])
    urls = (part["image_url"]["url"] for part in parts if "image_url" in part)
    return [base64.b64decode(url.partition(",")[2]) for url in urls]


def test_pictures_are_attached_sent_kept_and_deleted(page, server):
    page.goto(server.url)
    small, removed, sideways = saved(picture(40, 30)), saved(picture(9, 9)), Image.Exif()
    sideways[0x0112] = 6
    photo = saved(picture(2560, 100), "JPEG", exif=sideways)
    with page.expect_file_chooser() as chooser:
        page.get_by_role("button", name="Picture").click()
    chooser.value.set_files({"name": "a.jpg", "mimeType": "image/jpeg", "buffer": photo})
    give(page, "drop", removed)
    give(page, "paste", small)
    give(page, "paste", b"text")
    expect(page.get_by_role("alert")).to_contain_text("a.png is no picture")
    page.get_by_label("Remove picture 2").click()
    page.reload()
    expect(page.locator("#attached img[src]")).to_have_count(2)

    first = sent_by(page, "Send")
    assert (Image.open(io.BytesIO(first[0])).size, first[1:]) == ((80, 2048), [small])
    expect(page.locator("article small")).to_contain_text("tokens/s")
    page.reload()
    expect(page.locator("article.user img").last).to_have_js_property("naturalWidth", 40)
    expect(page.locator("#attached img")).to_have_count(0)
    assert sent_by(page, "Regenerate") == first
    page.get_by_label("Message").fill("and now?")
    assert sent_by(page, "Send") == first

    assert page.evaluate(COUNT_KEPT) == 2
    page.on("dialog", lambda dialog: dialog.accept())
    page.get_by_role("button", name="Delete").click()
    assert page.evaluate(COUNT_KEPT) == 0


def test_a_picture_that_finds_no_room_is_sent_and_its_loss_is_shown(page, server):
    page.goto(server.url)
    page.evaluate(
        "() => { IDBObjectStore.prototype.put = function () { this.transaction.abort() } }"
    )
    give(page, "paste", data := saved(picture(40, 30)))
    expect(page.get_by_role("alert")).to_contain_text("a reload will lose it")
    page.get_by_label("Message").fill("what?")
    assert sent_by(page, "Send") == [data]
    page.reload()
    expect(page.locator("article.user")).to_have_text("what?")
    expect(page.get_by_alt_text("no longer has")).to_be_visible()
    assert sent_by(page, "Regenerate") == []


def test_a_model_that_cannot_see_refuses_and_the_picture_is_there_to_try_again(page):
    with in_this_process(BONSAI, threads=1) as served:
        page.goto(served.url)
        expect(page.locator("#model")).to_have_text(BONSAI.name)
        expect(page.locator("#attach")).to_be_hidden()
        give(page, "drop", data := saved(picture(40, 30)))
        assert sent_by(page, "Send") == [data]
        expect(page.get_by_role("alert")).to_contain_text(f"{BONSAI.name} cannot see pictures")
        assert sent_by(page, "Try again") == [data]
        expect(page.locator("#attached img")).to_have_count(1)
