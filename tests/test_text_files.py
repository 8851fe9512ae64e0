"""Tables in the encodings that spreadsheets use around the world."""

import json

import pytest

from clipmill import text_files
from clipmill.errors import InputError
from clipmill.text_files import decode_caption, decode_text, open_text

CZECH = ["Černá kočka spí na střeše.", "Děti běží přes louku k řece.", "Žlutý člun u dřevěného můstku."]
POLISH = ["Żółta łódź płynie po jeziorze.", "Mały chłopiec głaszcze źrebię.", "Gęś śpi pod dużą jabłonią."]
TURKISH = ["Kırmızı bir balık suda yüzüyor.", "Yaşlı adam ağacın altında oturuyor.", "Çocuklar dağda kuş arıyor."]  # noqa: RUF001
TABLES = {
    "Czech": ("cp1250", CZECH),
    "Polish": ("cp1250", POLISH),
    "Turkish": ("cp1254", TURKISH),
    "Russian": ("cp1251", ["Рыжая кошка спит на диване.", "Дети играют в парке."]),
    "Japanese": ("cp932", ["猫がソファで寝ています。", "子供たちが公園で遊んでいます。"]),
    "French": ("cp1252", ["Une crème brûlée sur la table.", "Un garçon près de la fenêtre."]),
    "English with a pound": ("cp1252", ["a £5 note", "a dog"]),
    "English with a fraction": ("cp1252", ["½ cup of flour", "a crêpe"]),
    "UTF-16 without a mark": ("utf-16-be", CZECH),
    "UTF-32": ("utf-32", POLISH),
}


def table(captions):
    return "image;caption\r\n" + "".join(f"pics/{number}.png;{text}\r\n" for number, text in enumerate(captions))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "table.csv"


@pytest.mark.parametrize(("encoding", "captions"), TABLES.values(), ids=TABLES)
def test_a_table_reads_as_it_was_typed(path, logged, encoding, captions):
    text = table(captions)
    path.write_bytes(text.encode(encoding))
    assert list(open_text(path)) == text.splitlines(keepends=True)
    assert "".join(open_text(path, chunk=20)) == text
    assert decode_text(path.read_bytes()) == text
    assert any(f"read as {encoding}" in note for note in logged) == encoding.startswith("cp")


@pytest.mark.parametrize("encoding", ["utf-8", "cp1250"])
@pytest.mark.parametrize("form", [table, lambda captions: json.dumps(captions, ensure_ascii=False)])
def test_accents_may_begin_far_into_a_file(path, monkeypatch, encoding, form):
    monkeypatch.setattr(text_files, "_SAMPLE_BYTES", 1000)
    text = form(["a plain caption"] * 20_000 + CZECH)
    path.write_bytes(text.encode(encoding))
    assert "".join(open_text(path)) == text


def test_detection_reads_a_bounded_sample_and_none_of_an_ascii_file(path, monkeypatch):
    samples = []
    monkeypatch.setattr(text_files, "_SAMPLE_BYTES", 1000)
    monkeypatch.setattr(text_files, "_detect", lambda data: samples.append(len(data)) or "utf-8")
    for captions in (["a dog"], CZECH):
        path.write_bytes(table(captions * 1000).encode())
        list(open_text(path))
    assert len(samples) == 1
    assert samples[0] < 1100


def test_a_stray_byte_does_not_change_how_the_other_rows_read(path):
    path.write_bytes(table(CZECH).encode() + b"pics/3.png;caf\xe9\r\n")
    assert "".join(open_text(path)) == table([*CZECH, "caf\udce9"])


def test_the_flag_overrides_detection(path):
    text = table(["Рыжая кошка"])
    path.write_bytes(text.encode("koi8-r"))
    assert "".join(open_text(path, "koi8-r")) == text
    with pytest.raises(InputError, match="does not read as klingon"):
        list(open_text(path, "klingon"))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-32", "cp1252"])
@pytest.mark.parametrize("caption", ["a naïve painting", "città di Forlì", "a dog"])
def test_a_single_caption_is_unicode_or_western(caption, encoding):
    assert decode_caption(caption.encode(encoding)) == caption
