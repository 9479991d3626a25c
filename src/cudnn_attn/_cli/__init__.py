"""The ``cudnn-attn`` command."""

import typer

from . import cache, check

app = typer.Typer(
    help="Attention for PyTorch on cuDNN.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
)
app.command()(check.check)
app.add_typer(cache.app, name="cache")
