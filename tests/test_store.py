"""The disk cache and its command, with any bytes as plans."""

import errno
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
from typer.testing import CliRunner

from cudnn_attn import _kernel, _store
from cudnn_attn._cli import app
from cudnn_attn._kernel import compiler

KEY = _store.key("plan")


def test_what_is_written_is_read_back_from_a_private_folder(disk):
    assert (_store.read(KEY), _store.sizes_under(KEY)) == (None, [])
    _store.write(KEY, b"two\nlines", (3, 0))
    assert (_store.read(KEY, (3, 0)), _store.read(KEY, (3, 1))) == (b"two\nlines", None)
    assert _store.sizes_under(KEY) == [(3, 0)]
    assert [path.stat().st_mode & 0o077 for path in (disk.parent, disk, *disk.iterdir())] == [0] * 3


def test_the_default_is_in_the_users_cache_folder_and_the_empty_string_is_off(
    monkeypatch, tmp_path
):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.delenv("TORCH_HOME", raising=False)
    monkeypatch.chdir(tmp_path)
    _store.write(KEY, b"plan")
    assert (_store.read(KEY), list(tmp_path.iterdir())) == (None, [])
    monkeypatch.delenv("CUDNN_ATTN_CACHE_DIR")
    _store.write(KEY, b"plan")
    assert len(list(tmp_path.rglob("*.plan"))) == 1


def test_the_key_holds_our_version_and_our_source(monkeypatch):
    keys = {KEY, _store.key("other")}
    for name, value in {"__version__": "9", "_source_digest": str}.items():
        monkeypatch.setattr(_store, name, value)
        keys.add(_store.key("plan"))
    assert len(keys) == 4


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[:-1],
        lambda data: data[:-1] + b"?",
        lambda data: data * 2,
    ],
)
def test_a_damaged_file_is_a_miss_and_is_replaced(damage, disk):
    _store.write(KEY, b"plan")
    (path,) = disk.iterdir()
    path.write_bytes(damage(path.read_bytes()))
    assert _store.read(KEY) is None
    _store.write(KEY, b"plan")
    assert _store.read(KEY) == b"plan"


def test_a_file_under_another_plans_name_is_a_miss(disk):
    _store.write(KEY, b"plan", (1,))
    (disk / f"{KEY}-1.plan").rename(disk / f"{KEY}-2.plan")
    (disk / f"{KEY}-copy.plan").touch()
    assert (_store.read(KEY, (2,)), _store.sizes_under(KEY)) == (None, [(2,)])


def test_a_folder_that_others_can_write_to_is_not_used(disk):
    _store.write(KEY, b"plan")
    disk.chmod(0o777)
    _store.write(KEY, b"plan", (1,))
    assert (_store.read(KEY), len(list(disk.iterdir()))) == (None, 1)


def test_another_users_folder_is_not_used(disk, monkeypatch):
    _store.write(KEY, b"plan")
    monkeypatch.setattr(_store, "_USER", os.getuid() + 1)
    disk.rename(_store.folder())
    assert _store.read(KEY) is None


def test_a_file_in_place_of_the_folder_is_no_error(disk):
    disk.parent.touch()
    _store.write(KEY, b"plan")
    assert (_store.read(KEY), _store.sizes_under(KEY)) == (None, [])


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
def test_a_full_or_read_only_disk_is_no_error_and_keeps_what_it_has(code, disk, monkeypatch):
    def fail(*args, **kwargs):
        raise OSError(code, os.strerror(code))

    _store.write(KEY, b"old")
    for name in ("replace", "utime"):
        monkeypatch.setattr(os, name, fail)
    _store.write(KEY, b"new")
    assert (_store.read(KEY), len(list(disk.iterdir()))) == (b"old", 1)


def test_the_least_recently_used_files_go_past_the_limit(disk, monkeypatch):
    monkeypatch.setattr(_store, "LIMIT_BYTES", 3500)
    for n in range(3):
        _store.write(KEY, bytes(1000), (n,))
        os.utime(disk / f"{KEY}-{n}.plan", (n, n))
    _store.read(KEY, (0,))
    _store.write(KEY, bytes(1000), (3,))
    assert sorted(_store.sizes_under(KEY)) == [(0,), (2,), (3,)]


def test_readers_never_see_half_a_write(disk):
    payloads = [bytes([n]) * 200_000 for n in range(8)]

    def work(payload):
        return [(_store.write(KEY, payload), _store.read(KEY))[1] in payloads for _ in range(20)]

    with ThreadPoolExecutor(8) as pool:
        assert all(map(all, pool.map(work, payloads)))
    assert len(list(disk.iterdir())) == 1


def test_the_command_lists_and_clears_only_our_files(disk):
    def command(name):
        result = CliRunner().invoke(app, ["cache", name])
        assert result.exit_code == 0
        return result.output

    assert command("list") == f"0 files (0.0 MiB) in {disk}\n"
    _store.write(KEY, b"plan", contents="a [forward] plan")
    (disk / "broken.plan").touch()
    (disk / "notes.txt").touch()
    assert all(text in command("list") for text in ("a [forward] plan", "damaged", "2 files"))
    assert command("clear").startswith("Removed 2 files")
    assert [path.name for path in disk.iterdir()] == ["notes.txt"]


def test_the_command_says_why_it_cannot_use_a_folder(disk):
    disk.mkdir(parents=True)
    disk.chmod(0o777)
    result = CliRunner().invoke(app, ["cache", "clear"])
    assert (result.exit_code, "others can write" in result.output) == (1, True)


def test_the_module_runs_as_the_command():
    command = [sys.executable, "-m", "cudnn_attn", "cache"]
    assert "is off" in subprocess.check_output([*command, "list"], text=True)
    assert subprocess.run([*command, "purge"], capture_output=True).returncode == 2


@pytest.mark.parametrize("command", ["list", "clear"])
@pytest.mark.parametrize("name", ["loop", "x" * 300], ids=["symlink loop", "overlong name"])
def test_the_command_reports_a_path_that_cannot_be_resolved(name, command, tmp_path, monkeypatch):
    (tmp_path / "loop").symlink_to("loop")
    monkeypatch.setenv("CUDNN_ATTN_CACHE_DIR", str(tmp_path / name))
    result = CliRunner().invoke(app, ["cache", command])
    assert (result.exit_code, "Cannot use the disk cache" in result.stderr) == (1, True)


def test_a_kernels_key_changes_with_triton_and_with_ptxas(tmp_path, monkeypatch):
    entry, ptxas = tmp_path / "__init__.py", tmp_path / "backends/nvidia/bin/ptxas"
    ptxas.parent.mkdir(parents=True)
    monkeypatch.setattr(compiler, "find_spec", lambda name: SimpleNamespace(origin=str(entry)))
    monkeypatch.setattr(_kernel, "identify_toolchain", compiler.identify_toolchain.__wrapped__)

    def make_key(version, ptxas_size):
        entry.write_text(f"__version__ = {version!r}")
        ptxas.write_bytes(bytes(ptxas_size))
        return _kernel._key(_kernel.Kernel("module", "name", ()), torch.device("cpu"))

    keys = [make_key("3.6.0", 1), make_key("3.9.0", 1), make_key("3.9.0", 2)]
    assert make_key("3.6.0", 1) == keys[0]
    monkeypatch.setenv("TRITON_PTXAS_PATH", str(ptxas))
    assert len({*keys, make_key("3.6.0", 1)}) == 4
