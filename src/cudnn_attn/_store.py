"""The disk cache: machine code in a private folder. No fault here is an error for the caller.

A file is a checksum, a line of JSON for people, and the payload. The checksum covers the file's
name too, which is a digest of all that the payload depends on.
"""

import hashlib
import json
import logging
import os
import sys
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

import torch

from ._version import __version__

LIMIT_BYTES = 256 * 2**20

_SUFFIX, _UNFINISHED = ".plan", ".unfinished"
_CHECKSUM_BYTES = hashlib.sha256().digest_size
_USER = 0 if sys.platform == "win32" else os.getuid()
_log = logging.getLogger("cudnn_attn")


class Stored(NamedTuple):
    path: Path
    size: int
    last_used: float

    def about(self) -> dict[str, str]:
        """What ``write`` was told of the file, or nothing if it is damaged."""
        try:
            return json.loads(_verified(self.path)[0])
        except OSError:
            return {}


def folder() -> Path | None:
    """This user's part of the cache, or None if the cache is off."""
    root = os.environ.get("CUDNN_ATTN_CACHE_DIR", os.path.join(torch.hub.get_dir(), "cudnn-attn"))
    return Path(os.path.expanduser(root), f"user-{_USER}") if root else None


def key(*parts: object) -> str:
    """A digest of ``parts`` and of this library."""
    return hashlib.sha256(repr((parts, __version__, _source_digest())).encode()).hexdigest()[:32]


def read(key: str, sizes: Sequence[int] = ()) -> bytes | None:
    try:
        path = _private_folder() / _name(key, sizes)
        payload = _verified(path)[1]
    except OSError as error:
        _log.debug("nothing usable on disk: %s", error)
        return None
    with suppress(OSError):
        os.utime(path)
    return payload


def write(key: str, payload: bytes, sizes: Sequence[int] = (), **about: str) -> None:
    if (home := folder()) is None:
        return
    name, body = _name(key, sizes), json.dumps(about).encode() + b"\n" + payload
    try:
        for level in (home.parent, home):
            level.mkdir(0o700, parents=True, exist_ok=True)
        descriptor, unfinished = tempfile.mkstemp(_UNFINISHED, dir=_private_folder())
        try:
            with open(descriptor, "wb") as file:
                file.write(_checksum(name, body) + body)
            os.replace(unfinished, home / name)
        finally:
            Path(unfinished).unlink(missing_ok=True)
        _trim()
    except OSError as error:
        _log.info("could not keep a plan on disk: %s", error)


def sizes_under(key: str) -> list[tuple[int, ...]]:
    """The sizes that ``key`` has been written with."""
    try:
        names = [path.stem.split("-")[1:] for path in _private_folder().glob(f"{key}-*{_SUFFIX}")]
    except OSError:
        return []
    return [tuple(map(int, parts)) for parts in names if all(map(str.isdecimal, parts))]


def contents() -> list[Stored]:
    """Our files, most recently used first. Raises ``OSError`` if the folder cannot be used."""
    found = []
    with suppress(FileNotFoundError):
        for path in _private_folder().iterdir():
            if path.suffix in (_SUFFIX, _UNFINISHED):
                with suppress(FileNotFoundError):  # another process removed it
                    status = path.stat()
                    found.append(Stored(path, status.st_size, status.st_mtime))
    return sorted(found, key=lambda stored: stored.last_used, reverse=True)


def _trim() -> None:
    total = 0
    for stored in contents():
        total += stored.size
        if total > LIMIT_BYTES:
            stored.path.unlink(missing_ok=True)


def _private_folder() -> Path:
    if (home := folder()) is None:
        raise FileNotFoundError("the disk cache is off")
    status = home.stat()
    # Windows has no such owners or modes; a profile's folders are private there already.
    if sys.platform != "win32" and (status.st_uid != _USER or status.st_mode & 0o022):
        raise PermissionError(f"{home} belongs to another user, or others can write to it")
    return home


def _verified(path: Path) -> tuple[bytes, bytes]:
    with path.open("rb") as file:
        if os.fstat(file.fileno()).st_uid != _USER:
            raise PermissionError(f"{path} belongs to another user")
        checksum, body = file.read(_CHECKSUM_BYTES), file.read()
    if checksum != _checksum(path.name, body):
        raise OSError(f"{path} is damaged")
    about, _, payload = body.partition(b"\n")
    return about, payload


def _name(key: str, sizes: Sequence[int]) -> str:
    return "-".join([key, *map(str, sizes)]) + _SUFFIX


def _checksum(name: str, body: bytes) -> bytes:
    return hashlib.sha256(name.encode() + body).digest()


@cache
def _source_digest() -> str:
    """Checkouts that share a version may still build different machine code."""
    sources = sorted(Path(__file__).parent.rglob("*.py"))
    return hashlib.sha256(b"".join(map(Path.read_bytes, sources))).hexdigest()
