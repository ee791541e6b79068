"""A digest follows the content alone, whichever threads make it and whatever becomes of them."""

import hashlib
import threading

import pytest

from mindrt.program import digests

CONTENT = bytes(range(251)) * 40
BLOCK = 1000


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.setattr(digests, "_BLOCK_BYTES", BLOCK)
    monkeypatch.setattr("os.cpu_count", lambda: 4)
    (tmp_path / "model").write_bytes(CONTENT)
    return tmp_path / "model"


def expected():
    blocks = (hashlib.sha256(CONTENT[start : start + BLOCK]).digest() for start in range(0, len(CONTENT), BLOCK))
    return hashlib.sha256(b"".join(blocks)).hexdigest()


def test_a_file_and_its_bytes(file):
    assert digests.digest_file(file).result() == digests.digest_bytes(CONTENT) == expected()


def test_a_block_that_a_helper_fails_on_is_digested_again(file, monkeypatch):
    failed = threading.Event()

    def digest(block):
        if threading.current_thread().name == "mindrt-digest":
            failed.set()
            raise OSError
        return hashlib.sha256(block).digest()

    monkeypatch.setattr(digests, "_sha256", digest)
    digesting = digests.digest_file(file)
    assert failed.wait(60) and digesting.result() == expected()


def test_no_helper_outlives_a_load_that_fails(file):
    with pytest.raises(KeyError), digests.digest_ahead(file):
        raise KeyError
    assert "mindrt-digest" not in [it.name for it in threading.enumerate()]
