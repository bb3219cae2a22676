"""Pictures as people have them, and in each command."""

import base64
import io
import json
import struct
import zlib
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image, ImageOps
from support import BONSAI, outcome
from support.seeing import IMAGE, picture, write_seeing_folder

from rlx_run import Conversation, RlxError, evaluate, load, pictures
from rlx_run.options.loading import ModelOptions
from rlx_run.pictures import Picture

PLAIN = picture(24, 16)
GREY = PLAIN.convert("L")
ONLY_LETTERS = ",".join(f"{token}=50" for token in range(3, 28))
BAD_EXIF = b"Exif\0\0garbagegarbage"
LABEL = ["--choice", "a", "--choice", "b"]


def saved(image, format="PNG", **settings):
    image.save(file := io.BytesIO(), format, **settings)
    return file.getvalue()


def turned(orientation):
    (exif := Image.Exif())[0x0112] = orientation
    return exif


def on_nothing(image):
    """Its white is transparent, and black underneath."""
    pixels = np.array(image.convert("RGBA"))
    pixels[(pixels == 255).all(axis=2)] = 0
    return Image.fromarray(pixels)


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        (saved(PLAIN, "WEBP", lossless=True), PLAIN),
        (saved(PLAIN, "BMP"), PLAIN),
        (saved(PLAIN.quantize(), "GIF", save_all=True, append_images=[GREY]), PLAIN),
        (saved(PLAIN.rotate(90, expand=True), exif=turned(6)), PLAIN),
        (saved(PLAIN.rotate(270, expand=True), "WEBP", lossless=True, exif=turned(8)), PLAIN),
        (saved(PLAIN.transpose(Image.Transpose.FLIP_LEFT_RIGHT), exif=turned(2)), PLAIN),
        (saved(on_nothing(PLAIN)), PLAIN),
        (saved(Image.new("P", (2, 2)), transparency=0), Image.new("L", (2, 2), 255)),
        (saved(Image.new("LA", (2, 2), (0, 128))), Image.new("L", (2, 2), 127)),
        (saved(GREY), GREY),
        (saved(Image.fromarray(np.array(GREY, np.uint16) * 257)), GREY),
        (saved(GREY.convert("1")), GREY.convert("1")),
        (saved(PLAIN, exif=BAD_EXIF), PLAIN),
        (saved(PLAIN, "WEBP", lossless=True, exif=BAD_EXIF), PLAIN),
    ],
    ids=range(14),
)
def test_a_picture_has_the_pixels_that_a_viewer_shows(data, expected):
    found = Picture(data, "it")
    assert found.size == expected.size
    assert np.array_equal(found.pixels(), expected.convert("RGB"))


@pytest.mark.parametrize("orientation", range(10))
def test_every_orientation_turns_as_in_pillow(orientation):
    data = saved(PLAIN, exif=turned(orientation))
    expected, found = ImageOps.exif_transpose(Image.open(io.BytesIO(data))), Picture(data, "it")
    assert found.size == expected.size
    assert np.array_equal(found.pixels(), expected)


def test_pictures_that_python_makes():
    assert Picture.of(Image.new("I", (2, 2), 200), "it").pixels().getpixel((0, 0)) == (200,) * 3
    PLAIN.save(file := io.BytesIO(), "PNG")
    assert np.array_equal(Picture.of(file, "it").pixels(), PLAIN)


@pytest.mark.parametrize("mode", ["RGB", "CMYK"])
def test_a_jpeg_is_upright_and_in_its_own_colours(mode):
    sideways = PLAIN.rotate(90, expand=True).convert(mode)
    found = Picture(saved(sideways, "JPEG", quality=100, subsampling=0, exif=turned(6)), "it")
    assert found.size == PLAIN.size
    assert np.abs(np.array(found.pixels(), int) - np.array(PLAIN)).max() <= 4


def header_of(width, height):
    chunk = b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)
    return saved(PLAIN)[:12] + chunk + zlib.crc32(chunk).to_bytes(4) + saved(PLAIN)[33:]


@pytest.mark.parametrize(
    ("given", "words"),
    [
        (header_of(12_000, 12_000), "limit of 120,000,000 pixels"),
        (header_of(2**31 - 1, 2**31 - 1), "limit of 120,000,000 pixels"),
        (saved(PLAIN) + bytes(9999), "limit of 0 MiB"),
        (saved(PLAIN, "TIFF"), "is no JPEG, PNG"),
        (b"", "it is empty"),
        (saved(PLAIN)[:-40], "damaged picture"),
        ("/etc/hosts.png", "inline data"),
        ("https://example.com/a.png", "inline data"),
        (7, "or one of Pillow's images, not int"),
        (Image.open(io.BytesIO(saved(PLAIN)[:-40])), "damaged picture"),
        (Image.new("L", (0, 0)), "damaged picture"),
    ],
    ids=range(11),
)
def test_a_bad_picture_is_named(monkeypatch, given, words):
    monkeypatch.setattr(pictures, "MAX_BYTES", 9999)
    with pytest.raises(RlxError, match=words):
        Picture.of(given, "it").pixels()


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_seeing_folder(tmp_path_factory.mktemp("seeing"), "qwen35")


@pytest.fixture
def photos(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = ["photos/a/one two.PNG", "photos/a/x.webp", "photos/b/y.jpg"]
    for seed, name in enumerate(names):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        picture(30, 20, seed).save(name)
    return names


def test_the_command_and_every_form_in_python_agree(cli, model, photos):
    runner, data = load(model), Path(photos[0]).read_bytes()
    flags = ["--image", photos[0], "--image", photos[1], "-n", 3, "--logprobs", 1, "--json"]
    expected = outcome(cli("run", model, "what?", *flags).json)
    assert expected["prompt_token_ids"].count(IMAGE) == 2 * 4 * 2
    url = f"data:image/png;base64,{base64.encodebytes(data).decode()}"
    for first in (photos[0], Path(photos[0]), data, url, picture(30, 20)):
        result = runner.chat("what?", images=[first, photos[1]], max_tokens=3, logprobs=1)
        assert outcome(result) == expected
    fewer = runner.chat("what?", images=photos[0], max_tokens=0, image_tokens=2)
    assert fewer.prompt_token_ids.count(IMAGE) == 1
    assert "images" in cli("inspect", model).out


def test_a_model_that_cannot_see_says_so(cli, photos):
    cli("run", BONSAI, "Hi", "--image", photos[0]).refused(2, "tiny-bonsai.gguf cannot see")
    cli("batch", BONSAI, "-i", "photos", "-o", "o.csv", *LABEL).refused(2, "cannot see")
    cli("chat", BONSAI, stdin=f"/image {photos[0]}".encode()).refused(2, "cannot see")
    cli("run", BONSAI, "Hi", "--image", "absent.png").refused(1, "cannot read absent.png")


def test_text_cannot_stand_in_for_a_picture(model, photos, template):
    source = template("{% for m in messages %}{{ m.content }}{% endfor %}")
    runner = load(model)
    with pytest.raises(RlxError, match="has no token for"):  # as text, in this vocabulary
        runner.chat("<|image_pad|>", images=photos[0])
    plain = runner.chat("a", images=photos[0], max_tokens=0, chat_template=source)
    assert plain.prompt_token_ids == [IMAGE - 1, *[IMAGE] * 8, IMAGE + 1, 3]
    blind = "{# image #}{% for m in messages if m.content is string %}{{ m.content }}{% endfor %}"
    with pytest.raises(RlxError, match="shows 0 of the 1 pictures"):
        runner.chat("a", images=photos[0], chat_template=template(blind))


def test_a_saved_chat_keeps_its_pictures(cli, model, photos):
    typed = "/image 'photos/a/one two.PNG'\nwhat?\nand?\n/save chat.json\n"
    assert (
        cli(
            "chat", model, "--temp", 0, "-n", 3, "--logit-bias", ONLY_LETTERS, stdin=typed.encode()
        ).status
        == 0
    )
    talk = Conversation(load(model), temperature=0, max_tokens=3, logit_bias=ONLY_LETTERS)
    talk.reply("what?", [photos[0]]), talk.reply("and?")
    assert talk.last.cached_tokens > 8
    Path(photos[0]).unlink()
    loaded = Conversation(load(model), temperature=0, max_tokens=3, logit_bias=ONLY_LETTERS)
    loaded.load("chat.json")
    assert loaded.messages == talk.messages
    assert outcome(loaded.reply("more")) == outcome(talk.reply("more"))


def test_a_folder_a_column_and_python_get_the_same_labels(cli, model, photos):
    runner = load(model)
    alone = [runner.chat("which?", images=name, choice=["a", "b"]) for name in photos]
    expected = [one.choice_probabilities["a"] for one in alone]
    inside = [name.removeprefix("photos/") for name in photos]
    pd.DataFrame({"Image": inside, "file": photos}).to_csv("photos/t.csv", index=False)
    pd.DataFrame({"image": photos}).to_json("t.json", orient="records")
    for source, *flags in (
        ("photos", "--template", "which?"),
        ("photos/t.csv", "--template", "{image}which?"),
        ("photos/t.csv", "--template", "which?", "--image-column", "file"),
        ("t.json", "--template", "which?"),
    ):
        ran = cli("batch", model, "-i", source, "-o", "o.csv", "--overwrite", *LABEL, *flags)
        assert pd.read_csv("o.csv").probability_a.tolist() == expected, ran.err
    request = json.dumps({"prompt": "which?", "images": photos[:1]}).encode()
    record = cli("batch", model, "-i", "-", "-o", "-", *LABEL, stdin=request).json
    assert record["choice_probabilities"]["a"] == expected[0]
    labels = runner.label(map(Path, photos), ["a", "b"], template="which?")
    assert [label.probabilities["a"] for label in labels] == expected

    flags = ["--template", "{image}which?", "--examples", "photos", "--calibrate", "photos", *LABEL]
    scored = cli("eval", model, "-i", "photos", "--expected", "folder", "--json", *flags).json
    pairs = list(zip(photos, "aab", strict=True))
    aids = {"template": "{image}which?", "examples": pairs, "calibrate": pairs}
    found = evaluate(runner, photos, list("aab"), ["a", "b"], **aids)
    assert (found.accuracy, found.choice_offset) == (scored["accuracy"], scored["choice_offset"])


def test_a_bad_picture_fails_its_row_and_a_changed_one_is_noticed(cli, model, photos):
    job = [
        "batch",
        model,
        "-i",
        "photos",
        "-o",
        "o.csv",
        "--template",
        "which?",
        *LABEL,
        "--resume",
    ]
    Path(photos[1]).write_bytes(b"no picture")
    assert (cli(*job).status, pd.read_csv("o.csv").error.isna().tolist()) == (
        1,
        [True, False, True],
    )
    picture(9, 9).save(photos[0])
    cli(*job).refused(1, "different input")
    Path("photos/notes.txt").write_text("x")
    cli(*job).refused(2, "both pictures and documents")


@pytest.mark.parametrize("output", ["o.csv", "o.xlsx"])
def test_a_mended_picture_is_retried_alone(cli, model, photos, output):
    job = ["batch", model, "-i", "photos", "--template", "which?", *LABEL, "-o"]
    read = pd.read_excel if output.endswith("xlsx") else pd.read_csv
    assert cli(*job, f"whole-{output}").status == 0
    good = [Path(name).read_bytes() for name in photos]
    Path(photos[1]).write_bytes(b"")
    assert cli(*job, output).status == 1

    Path(photos[1]).write_bytes(good[1])
    Path(photos[2]).write_bytes(good[0])
    cli(*job, output, "--retry-failed").refused(1, "rows that did not fail were changed")
    Path(photos[2]).write_bytes(good[2])
    ran = cli(*job, output, "--retry-failed")
    assert (ran.status, "after 2 from before" in ran.err) == (0, True)
    assert read(output).equals(read(f"whole-{output}"))
    assert cli(*job, output, "--resume").status == 0


def test_no_picture_is_passed_over_or_taken_for_text(cli, model, photos):
    Path("photos/IMG.HEIC").write_bytes(b"\0\0\0\x18ftypheic")
    Path("photos/Thumbs.db").touch()
    Path(photos[2]).rename("photos/web.jfif")
    job = ["batch", model, *LABEL, "-o", "-", "--template"]
    ran = cli(*job, "which?", "-i", "photos")
    assert ("1 of 4 rows failed" in ran.err, "left out" in ran.err) == (True, False)
    assert cli(*job, "which?", "-i", photos[0]).status == 0

    Path("t.csv").write_text(f"image,photo\nphotos/IMG.HEIC,{photos[0]}\n")
    assert "save it as one of those" in cli(*job, "{image}which?", "-i", "t.csv").err
    assert "use --image-column" in cli(*job, "{photo}which?", "-i", "t.csv").err


def test_a_picture_on_stdin_and_one_in_the_place_of_the_prompt(cli, model, photos):
    run = ["run", model, "-n", 3, "--json", "--logprobs", 2, "--logit-bias", f"{IMAGE}=-100"]
    expected = cli(*run, "which?", "--image", photos[0], "--device", "auto").json
    piped = cli(*run, "which?", "--image", "-", stdin=Path(photos[0]).read_bytes()).json
    assert piped["logprobs"] == expected["logprobs"]
    cli(*run, "--image", *photos[:2]).refused(2, photos[1], "--image before each")


@pytest.mark.parametrize(
    ("given", "taken"),
    [("auto", "cpu"), ("gpu,cpu", "cpu"), ("gpu", "gpu"), ("reference", "reference")],
)
def test_pictures_take_the_cpu_if_it_is_among_the_devices(given, taken):
    assert ModelOptions(device=given).for_pictures().device == (taken,)
