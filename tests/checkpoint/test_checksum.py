import zipfile

import torch

from clipmill.checkpoint.checksum import check_seal, save_sealed


def test_a_sealed_file_is_an_ordinary_torch_file(tmp_path):
    save_sealed({"x": torch.arange(5)}, tmp_path / "a.pt")
    assert check_seal(tmp_path / "a.pt") == "sound"
    assert torch.load(tmp_path / "a.pt", weights_only=True)["x"].tolist() == [0, 1, 2, 3, 4]
    with zipfile.ZipFile(tmp_path / "a.pt") as archive:
        assert archive.testzip() is None
        assert archive.comment.startswith(b"clipmill-sha256:")


def test_a_changed_bit_or_a_cut_at_any_byte_is_noticed(tmp_path):
    save_sealed({"x": torch.arange(5)}, tmp_path / "a.pt")
    sound = (tmp_path / "a.pt").read_bytes()
    for position in range(len(sound)):
        for data in (sound[:position], sound[:position] + bytes([sound[position] ^ 1]) + sound[position + 1 :]):
            (tmp_path / "a.pt").write_bytes(data)
            assert check_seal(tmp_path / "a.pt") != "sound"
