"""Decodes users' text files, whatever their Unicode encoding and line endings."""

import codecs

from kvboost.errors import PromptError

_BOMS = {  # UTF-32 first, since its little-endian byte-order mark begins with UTF-16's
    "utf-32": (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE),
    "utf-16": (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE),
}


def decode_text(data: bytes, name: str) -> str:
    """Decode UTF-8, or UTF-16 or UTF-32 with a byte-order mark. Line endings become `\\n`."""
    encoding = next((codec for codec, boms in _BOMS.items() if data.startswith(boms)), "utf-8-sig")
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        if encoding == "utf-8-sig" and b"\0" in data:
            raise _not_text(name) from None
        line = data.count(b"\n", 0, error.start) + 1
        raise PromptError(f"{name}, line {line}: not valid Unicode; save it as UTF-8") from None
    if "\0" in text:
        raise _not_text(name)
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _not_text(name: str) -> PromptError:
    return PromptError(f"{name} holds NUL bytes; if it is text, save it as UTF-8")
