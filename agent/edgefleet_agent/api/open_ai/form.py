"""Reads a `multipart/form-data` body that is whole in memory, without copying its file."""

from collections.abc import Iterator
from email.message import Message
from email.parser import BytesHeaderParser

from edgefleet_common.errors import InputError

MAX_PARTS, MAX_HEADER_BYTES, MAX_FIELD_BYTES = 64, 8192, 65_536
_DAMAGED = "The form is damaged, or cut off."


def take_form(body: bytearray, content_type: str, file: str, example: str) -> dict[str, list[str]]:
    """Returns the form's fields, and leaves in `body` only the one named `file`."""
    (header := Message())["content-type"] = content_type
    if header.get_content_type() != "multipart/form-data" or not (mark := header.get_boundary()):
        raise InputError(f"Send a form, as in {example}")
    fields: dict[str, list[str]] = {}
    files = []
    for name, start, end in _parts(body, f"\r\n--{mark}".encode(errors="replace")):
        if name == file:
            files.append((start, end))
        elif end - start > MAX_FIELD_BYTES:
            raise InputError(f"The field {name[:40]!r} is too long. The sound belongs in `{file}`.")
        else:
            fields.setdefault(name, []).append(_text(body[start:end], name))
    if len(files) != 1 or files[0][0] == files[0][1]:
        raise InputError(f"The form needs one `{file}` that is not empty, as in {example}")
    del body[files[0][1] :], body[: files[0][0]]
    return fields


def _parts(body: bytearray, mark: bytes) -> Iterator[tuple[str, int, int]]:
    """Yields each part's name, and where its content begins and ends."""
    if (at := body.find(first := mark[2:])) < 0:
        raise InputError(_DAMAGED)
    at += len(first)
    for _ in range(MAX_PARTS):
        if body.startswith(b"--", at):
            return
        blank = body.find(b"\r\n\r\n", at, at + MAX_HEADER_BYTES)
        if blank < 0 or (end := body.find(mark, blank + 2)) < 0:
            raise InputError(_DAMAGED)
        headers = BytesHeaderParser().parsebytes(bytes(body[at:blank]).lstrip())
        yield str(headers.get_param("name", "", "content-disposition")), min(blank + 4, end), end
        at = end + len(mark)
    raise InputError(f"A form must have under {MAX_PARTS} fields.")


def _text(content: bytearray, name: str) -> str:
    try:
        return content.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"The field {name[:40]!r} is not UTF-8 text.") from error
