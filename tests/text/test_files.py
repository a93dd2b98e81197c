import pytest

from kvboost import PromptError
from kvboost.text.files import decode_text

TEXT = "Grüße,\n世界\n"


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_a_file_reads_alike_however_it_was_saved(encoding, ending):
    assert decode_text(("\ufeff" + TEXT.replace("\n", ending)).encode(encoding), "f") == TEXT


@pytest.mark.parametrize("data", ["a\nGrüße".encode("cp1252"), "plain".encode("utf-16-le")])
def test_an_encoding_that_cannot_be_detected_is_rejected(data):
    with pytest.raises(PromptError, match=r"notes\.txt.*UTF-8"):
        decode_text(data, "notes.txt")
