"""``cudnn-attn cache``."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime

import typer
from tabulate import tabulate

from .. import _store

app = typer.Typer(help="The plans kept on disk.", no_args_is_help=True)


@app.command("list")
def list_plans() -> None:
    """Show the plans and kernels on disk, most recently used first."""
    with _stored_files() as files:
        rows = [
            {
                "last used": f"{datetime.fromtimestamp(file.last_used):%Y-%m-%d %H:%M}",
                "KiB": round(file.size / 1024),
                **(file.about() or {"contents": "damaged or unfinished"}),
            }
            for file in files
        ]
        if rows:
            typer.echo(tabulate(rows, "keys") + "\n")
        typer.echo(f"{_amount(files)} in {_store.folder()}")


@app.command()
def clear() -> None:
    """Remove the plans and kernels on disk. They are built again when needed."""
    with _stored_files() as files:
        for file in files:
            file.path.unlink(missing_ok=True)
        typer.echo(f"Removed {_amount(files)} from {_store.folder()}")


@contextmanager
def _stored_files() -> Iterator[list[_store.Stored]]:
    if _store.folder() is None:
        typer.echo("The disk cache is off: CUDNN_ATTN_CACHE_DIR is the empty string.")
        raise typer.Exit
    try:
        yield _store.contents()
    except OSError as error:
        typer.echo(f"Cannot use the disk cache: {error}. CUDNN_ATTN_CACHE_DIR moves it.", err=True)
        raise typer.Exit(1) from None


def _amount(files: list[_store.Stored]) -> str:
    mebibytes = sum(file.size for file in files) / 2**20
    return f"{len(files)} file{'s' * (len(files) != 1)} ({mebibytes:.1f} MiB)"
