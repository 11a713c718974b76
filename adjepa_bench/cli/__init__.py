"""The command line. Each command imports its implementation when called, so `--help` is fast."""

import functools
import inspect
import sys
from collections.abc import Callable, Sequence
from importlib import metadata
from typing import NoReturn

import tyro

from adjepa_bench.cli import boards, diagnosis, flags, running, studies, tools
from adjepa_bench.errors import CellsFailed, ModelError, UsageError, make_unknown_name_error
from adjepa_bench.utils.pinning import pin_sources
from adjepa_bench.utils.text import escape_control_characters

COMMANDS: dict[str, Callable[..., None]] = {
    "run": running.run,
    "list": running.list_all,
    "show": tools.show,
    "new": tools.new,
    "check": tools.check,
    "score": running.score,
    "export": tools.export,
    "report": boards.report,
    "diagnose": diagnosis.diagnose,
    "compare": boards.compare,
    "submit": boards.submit,
    "verify": boards.verify,
    "leaderboard": boards.leaderboard,
    "reproduce": studies.reproduce,
}
_PROGRAM = "adjepa-bench"
_DESCRIPTION = "Train and score latent world models. --version prints the installed version."


def main(arguments: Sequence[str] | None = None) -> None:
    """Run one command, and exit with status 1 on a failure, 2 on a usage error or 130 on Ctrl-C.

    Args:
        arguments: Default: `sys.argv[1:]`.
    """
    try:
        with pin_sources():
            _dispatch(list(sys.argv[1:] if arguments is None else arguments) or ["--help"])
    except UsageError as error:
        _exit_with_errors(2, error)
    except CellsFailed as error:
        _exit_with_errors(1, *error.failures)
    except (ModelError, OSError) as error:
        _exit_with_errors(1, error)
    except KeyboardInterrupt:
        message = "interrupted. Finished cells are saved, and the same command resumes the rest"
        _exit_with_errors(130, message)


def _dispatch(arguments: list[str]) -> None:
    name, commands = arguments[0], dict(COMMANDS)
    if name == "--version":
        print(_PROGRAM, metadata.version(_PROGRAM))
        return
    if name not in (*COMMANDS, "-h", "--help"):
        raise make_unknown_name_error("command", name, COMMANDS)
    if name in COMMANDS and "scoped_flags" in inspect.signature(COMMANDS[name]).parameters:
        arguments, scoped_flags = flags.split_scoped_flags(arguments)
        commands[name] = functools.partial(COMMANDS[name], scoped_flags=scoped_flags)
    tyro.extras.subcommand_cli_from_dict(
        commands, prog=_PROGRAM, description=_DESCRIPTION, args=flags.merge_list_flags(arguments)
    )


def _exit_with_errors(status: int, *messages: object) -> NoReturn:
    for message in messages:
        text = escape_control_characters(str(message), keep_newlines=True)
        print(f"error: {text}", file=sys.stderr)
    sys.exit(status)
