"""Packed and encoded files give their text, and every kind of damage is reported."""

import bz2
import gzip
import io
import lzma
import zipfile

import pyarrow as pa
import pytest

from tpuapps.storage import text

LINES = "".join(f"{number},São Paulo\n" for number in range(3000))
PACKERS = {
    "gzip": gzip.compress,
    "bzip2": bz2.compress,
    "xz": lzma.compress,
    "zstd": lambda content: pa.compress(content, "zstd", asbytes=True),
}


def read(content, **options):
    return "".join(f"{lines}\n" for _, lines in text.line_blocks(io.BytesIO(content), 1000, **options))


@pytest.mark.parametrize("name", PACKERS)
def test_every_stream_is_read_and_checked(name):
    stream = PACKERS[name](LINES.encode())
    assert read(stream * 2) == LINES * 2
    for second in (b"zz" + stream[2:], stream[:20] + b"\xff\0\x11" + stream[23:], stream[:-3], stream[:2]):
        with pytest.raises(ValueError, match="damaged or cut off"):
            read(stream + second)


def test_xz_streams_may_be_padded():
    assert read((lzma.compress(LINES.encode()) + bytes(8)) * 2) == LINES * 2


def test_bgzf_needs_its_last_block():
    bgzf, packed = pytest.importorskip("Bio.bgzf"), io.BytesIO()
    packed.close = lambda: None
    with bgzf.BgzfWriter(fileobj=packed) as writer:
        writer.write(LINES.encode())
    assert read(packed.getvalue()) == LINES
    with pytest.raises(ValueError, match="ends a BGZF file"):
        read(packed.getvalue()[:-28])


def test_a_zip_member_is_checked():
    with zipfile.ZipFile(packed := io.BytesIO(), "w") as archive:
        archive.writestr("a.txt", LINES)
    assert read(packed.getvalue()) == LINES
    with pytest.raises(ValueError, match="CRC"):
        read(packed.getvalue().replace(b"2999", b"2998"))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("block", [100, 104, 1 << 18])
def test_unicode_reads_wherever_the_blocks_end(monkeypatch, encoding, block):
    monkeypatch.setattr(text, "BLOCK_BYTES", block)
    lines = "a" * 99 + "é€\n" + LINES[:2000] + "\n"
    assert read(lines.replace("\n", "\r\n").encode(encoding)) == lines


def test_a_late_nul_is_no_sign_of_utf_16(monkeypatch):
    monkeypatch.setattr(text, "BLOCK_BYTES", 100)
    lines = "a" * 100 + "\0xé.\n"
    assert read(lines.encode()) == lines


def test_other_encodings(monkeypatch):
    monkeypatch.setattr(text, "BLOCK_BYTES", 100)
    with pytest.warns(UserWarning, match="read as Windows-1252"):
        assert read(b"a\n" * 200 + LINES.encode("cp1252")) == "a\n" * 200 + LINES
    assert read("Тверь".encode("cp1251"), encoding="cp1251") == "Тверь\n"
    for content in ("東京、大阪".encode("shift_jis"), LINES.encode() + LINES.encode("cp1252")):
        with pytest.raises(ValueError, match="Give the encoding"):
            read(content)
