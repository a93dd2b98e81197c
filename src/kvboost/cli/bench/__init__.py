"""The flags and tables of `kvboost bench`. The measurements are in `kvboost.bench`."""

import typer

from kvboost.cli.bench import chunks, load, quality, restart, speculation, speed, streaming

app = typer.Typer(rich_markup_mode=None)
app.callback(invoke_without_command=True)(speed.speed)
app.command()(quality.quality)
app.command()(chunks.chunks)
app.command()(restart.restart)
app.command()(load.load)
app.command()(streaming.streaming)
app.command()(speculation.speculation)
