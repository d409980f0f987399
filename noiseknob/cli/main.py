"""The `noiseknob` command. Each subcommand's module is imported only when it runs."""

import argparse
import importlib
import io
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from noiseknob.cli.parser import parsers
from noiseknob.errors import UserError, error_summary, ignore_needless_warnings, one_line, user_location


def _config_dir(argv: Sequence[str]) -> Path | None:
    """Return the value of `--config-dir`. It is parsed before the rest, so that `--help` can list its choices."""
    early = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    early.add_argument("-cd", "--config-dir", type=Path, nargs="?")
    early.add_argument("-c", nargs="?")
    return early.parse_known_args(argv)[0].config_dir


def _parse(argv: Sequence[str]) -> argparse.Namespace:
    parser, commands = parsers(_config_dir(argv))
    if "_ARGCOMPLETE" in os.environ:  # The shell is asking for completions. `autocomplete` exits the process.
        import argcomplete

        argcomplete.autocomplete(parser, always_complete_options=False)
    if not argv or argv[0] not in commands:
        parser.parse_args(argv)  # Prints the help, the version or an error, and exits.
    arguments = commands[argv[0]].parse_intermixed_args(argv[1:])
    arguments.command, arguments.command_line = argv[0], ["noiseknob", *argv]
    return arguments


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status: 2 for bad input, 130 after an interrupt, or else the command's own."""
    arguments = _parse(sys.argv[1:] if argv is None else argv)
    if isinstance(sys.stdout, io.TextIOWrapper):  # Print the table even if the terminal cannot encode a character.
        sys.stdout.reconfigure(errors="backslashreplace")
    ignore_needless_warnings()
    try:
        return int(importlib.import_module(f"noiseknob.cli.{arguments.command}").main(arguments))
    except Exception as error:
        if user_location(error):
            message = error_summary(error)
        elif isinstance(error, UserError | OSError):
            message = one_line(error)
        else:  # A bug in noiseknob needs its traceback.
            raise
        print(f"error: {message}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("Interrupted. Finished work is kept, and the same command continues from there.", file=sys.stderr)
        return 130
