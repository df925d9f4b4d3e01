"""How results reach standard output: plain text that reads the same in a terminal and a log."""

import io
import shlex
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from typing import TextIO

import click

RESUMES = "gazekit.resumes"
"""A key of `Context.meta`: whether the same command would go on where this one is stopped."""


class PrintableOutput(io.TextIOBase):
    """Stands in for standard output while a command runs, and escapes control characters."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        lines = text.split("\n")
        if not all(map(str.isprintable, lines)):
            from gazedata.common.errors import printable

            lines = list(map(printable, lines))
        encoding = self._stream.encoding or "utf-8"
        self._stream.write("\n".join(lines).encode(encoding, "backslashreplace").decode(encoding))
        self._stream.flush()
        return len(text)

    def fileno(self) -> int:
        return self._stream.fileno()

    def isatty(self) -> bool:
        return self._stream.isatty()


def example(*commands: str) -> str:
    """The end of a command's help."""
    return "\b\nExample:\n" + "\n".join(f"  {command}" for command in commands)


def print_table(header: Sequence[str], rows: Iterable[Iterable[object]]) -> None:
    """Text to the left and numbers to the right, written as on the pages."""
    from gazedata.common.errors import printable
    from gazedata.pages.blocks import Table, format_table, format_value

    table = Table(header, list(map(list, rows)))
    text = format_table(table, "plain", lambda value: printable(format_value(value)))
    click.echo(textwrap.indent(text, "  "))


def print_next(*words: object) -> None:
    """Suggest the command that comes next, ready to paste."""
    plugins = click.get_current_context().find_root().params.get("plugins", ())
    words = (*(word for plugin in plugins for word in ("--plugin", plugin)), *words)
    click.echo(f"Next: gazekit {shlex.join(map(str, words))}")


def print_training_step(shards: object, labelled: Mapping[str, int], size_px: int) -> None:
    """Suggest the training that shards with these labels and this size allow."""
    from gazedata.camera import STRIDE_PX

    if labelled["gaze"] and size_px % STRIDE_PX:
        click.echo(f"To train a gaze model, normalize with a --size that {STRIDE_PX} divides.")
    else:
        print_next("train" if labelled["gaze"] else "pretrain-head", "--shards", shards)
