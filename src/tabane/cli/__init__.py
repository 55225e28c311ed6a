"""The `tabane` command."""

from __future__ import annotations

import sys
from collections.abc import Sequence

import typer

from tabane.cli import devices, generate, plan, prepare, train
from tabane.cli.encodings import let_anything_be_printed
from tabane.distributed.engine import CommunicationError
from tabane.distributed.world import abort

app = typer.Typer(help="Train language models and sample from them.", add_completion=False)
for command in (train.train, generate.generate, plan.plan, prepare.prepare, devices.devices):
    app.command()(command)


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs a command and returns its exit status. What a user can put right is reported in one line."""
    arguments = sys.argv[1:] if arguments is None else arguments
    let_anything_be_printed()
    try:
        return typer.main.get_command(app).main(list(arguments) or ["--help"], "tabane", standalone_mode=False) or 0
    except typer.TyperException as error:
        return _report(error.format_message(), error.exit_code)
    except OSError as error:
        return _report(f"{error.filename}: {error.strerror}." if error.filename else str(error))
    except MemoryError:
        return _report("out of memory; use a smaller --batch, --window or --size.")
    except (CommunicationError, FloatingPointError, ModuleNotFoundError, ValueError) as error:
        return _report(str(error))


def _report(message: str, status: int = 1) -> int:
    line = " ".join(["error:", *message.splitlines()])
    abort(line, status)  # if there are other ranks
    print(line, file=sys.stderr)
    return status
