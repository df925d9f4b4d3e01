"""The `gazekit` command. Each subcommand imports its library late, so that --help is instant."""

import io
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from typing import Any, NoReturn

import click

from . import comparison, data, demo, inference, inspection, models, results, training, webcam
from .output import RESUMES, PrintableOutput

RESUMING_COMMANDS = ("demo", "synth", "normalize", "pretrain-head", "train", "crossval")
"""Any other sets `RESUMES` in its context's `meta` when it can."""


class Stopped(SystemExit):
    """A signal asked the command to end."""


class Gazekit(click.Group):
    """Turns expected failures into one message and an exit status."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)  # In the order of use.

    def invoke(self, ctx: click.Context) -> Any:
        try:
            with _as_click_errors(), redirect_stdout(PrintableOutput(sys.stdout)):
                return super().invoke(ctx)
        except (KeyboardInterrupt, Stopped) as stop:
            resumes = ctx.invoked_subcommand in RESUMING_COMMANDS or ctx.meta.get(RESUMES)
            outcome = "to finish" if resumes else "to start over"
            with suppress(OSError):  # The terminal may be gone.
                click.echo(f"\nStopped. Run the same command again {outcome}.", err=True)
            sys.exit(stop.code if isinstance(stop, Stopped) else 128 + signal.SIGINT)
        except click.ClickException as error:
            if isinstance(error, click.NoSuchOption) and error.option_name == "--plugin":
                raise click.UsageError("Put --plugin before the command's name.") from None
            from gazedata.common.errors import printable_message

            error.message = printable_message(error.message)  # type: ignore[misc]
            raise


@contextmanager
def _as_click_errors() -> Iterator[None]:
    try:
        yield
    except (click.ClickException, click.exceptions.Exit, BrokenPipeError):
        raise
    except OSError as error:
        place = f"{error.filename}: " if error.filename else ""
        raise click.ClickException(f"{place}{error.strerror or error}.") from error
    except Exception as error:
        from gazedata.common.errors import GazekitError, UsageError

        if not isinstance(error, GazekitError):
            raise
        failure = click.UsageError if isinstance(error, UsageError) else click.ClickException
        raise failure(str(error)) from error


@click.group(
    cls=Gazekit,
    commands=[
        demo.demo,
        *data.COMMANDS,
        inspection.inspect,
        *training.COMMANDS,
        *results.COMMANDS,
        *comparison.COMMANDS,
        *models.COMMANDS,
        *inference.COMMANDS,
        *webcam.COMMANDS,
    ],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(package_name="gazekit", prog_name="gazekit")
@click.option(
    "--plugin",
    "plugins",
    multiple=True,
    metavar="FILE.py|MODULE",
    help="Import your own models, losses or datasets. Repeatable; also $GAZEKIT_PLUGINS.",
)
def gazekit(plugins: tuple[str, ...]) -> None:
    """3D gaze estimation, from raw dataset downloads to trustworthy results."""
    if plugins or os.environ.get("GAZEKIT_PLUGINS"):
        from gazedata import load_plugins

        load_plugins(*plugins)


@gazekit.result_callback()
def _after_success(*results: object, **options: object) -> None:
    if ranks := sys.modules.get("gazetrain.distributed"):  # Only if the command has loaded torch.
        ranks.leave_ranks()


def main() -> None:
    _on_termination(_stop)
    if os.environ.get("RANK", "0") != "0" and "LOCAL_RANK" in os.environ:
        from gazedata.progress import console

        console.quiet, sys.stdout = True, io.StringIO()
    try:
        gazekit(prog_name="gazekit")
    finally:
        _on_termination(signal.SIG_DFL)  # An exception in an exit handler would be printed.
        try:
            sys.stderr.flush()
        except OSError:  # Python would try again as it exits, and change the status to 120.
            sys.stderr = io.StringIO()


def _on_termination(handler: Any) -> None:
    for number in signal.Signals:
        # nohup starts a command with SIGHUP ignored. Windows has no such signal.
        if number.name in ("SIGTERM", "SIGHUP") and signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, handler)


def _stop(signal_number: int, frame: object) -> NoReturn:
    raise Stopped(128 + signal_number)
