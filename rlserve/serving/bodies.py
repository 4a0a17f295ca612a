"""Decodes the bodies of requests."""

import json
import zlib
from typing import Any

import orjson

from rlserve.serving.errors import Refusal
from rlserve.serving.mismatch import shown


def parsed(body: bytes) -> Any:
    try:
        try:
            return orjson.loads(body)
        except ValueError:  # Python's clients write NaN, which should be refused with its field's name.
            return json.loads(body)
    except json.JSONDecodeError as error:
        raise Refusal("body", f"It is not valid JSON: {error}." if body else "It is empty. Send JSON.") from None
    except UnicodeError:
        raise Refusal("body", "It is not valid JSON, as it is not UTF-8.") from None
    except ValueError:
        raise Refusal("body", "It holds a number of thousands of digits.") from None


def parsed_object(body: bytes) -> dict[str, Any]:
    if type(value := parsed(body)) is not dict:
        raise Refusal("body", f"It is {shown(value)}, but must be an object.")
    return value


def inflated(body: bytes, encoding: str, most: int) -> bytes:
    if encoding == "identity":
        return body
    if encoding not in ("gzip", "deflate"):
        raise Refusal("content-encoding", f"It is {shown(encoding)}, but must be gzip or deflate.", 415)
    try:
        body = zlib.decompressobj(zlib.MAX_WBITS | 32).decompress(body, most + 1)
    except zlib.error as error:
        raise Refusal("body", f"It is not {encoding}: {error}.") from None
    if len(body) > most:
        raise too_long(most)
    return body


def too_long(most: int) -> Refusal:
    return Refusal("body", f"It is longer than --max-body, {most:,} bytes. Send less at once.", 413)
