"""Calls the `towline` program, which knows the dialects, the snapshots, the daemon and the login."""

from __future__ import annotations

import json
import os
import subprocess
from typing import TYPE_CHECKING, Any

from towline._errors import BY_KIND, ConsentError, InvalidError, TowlineError

if TYPE_CHECKING:
    from collections.abc import Iterator, Mapping, Sequence

USAGE = 2


def find() -> str:
    """TOWLINE_PROGRAM; or the one that came in this package's wheel; or the one on the PATH."""
    if named := os.environ.get("TOWLINE_PROGRAM"):
        return named
    packages = os.path.dirname(os.path.dirname(os.path.realpath(__file__)))  # noqa: PTH120
    for scripts in ("../../../bin", "bin"):
        program = os.path.normpath(f"{packages}/{scripts}/towline")
        if os.access(program, os.X_OK):
            return program
    import shutil

    if found := shutil.which("towline"):
        return found
    raise TowlineError("the towline program is missing; install the wheel again, or set TOWLINE_PROGRAM")


class Program:
    def __init__(self, flags: Sequence[str], variables: Mapping[str, str | None]) -> None:
        self._flags = ["--json", "--json-messages", *flags]
        self._variables = dict(variables)

    def _start(self, words: Sequence[str], stdin: int, stderr: Any) -> subprocess.Popen[bytes]:
        merged = {**os.environ, **self._variables} if self._variables else {}
        try:
            return subprocess.Popen(
                [find(), *self._flags, *words],
                stdin=stdin,
                stdout=subprocess.PIPE,
                stderr=stderr,
                env={name: value for name, value in merged.items() if value is not None} or None,
                # Ctrl-C is the caller's to deal with.
                start_new_session=True,
            )
        except OSError as error:
            raise TowlineError(f"the towline program cannot be started: {error}") from None
        except ValueError:
            raise InvalidError("an argument or a variable holds a NUL character; take it out") from None

    def finish(self, words: Sequence[str], given: str | None = None) -> tuple[int, bytes, bytes]:
        with self._start(words, subprocess.DEVNULL if given is None else subprocess.PIPE, subprocess.PIPE) as child:
            try:
                printed, said = child.communicate(None if given is None else given.encode(errors="surrogateescape"))
            except BaseException:
                child.kill()
                raise
        return child.returncode, printed, said

    def call(self, *words: str, given: str | None = None) -> Any:
        """What the command prints, or None if it prints nothing."""
        code, printed, said = self.finish(words, given)
        check(code, said, has_answered=bool(printed))
        try:
            return json.loads(printed) if printed else None
        except ValueError:
            return printed.decode(errors="replace")

    def stream(self, *words: str) -> Iterator[Any]:
        """One object for each line that the command prints, as they come."""
        import tempfile

        # Not a pipe, which would hold the command up once it is full.
        with (
            tempfile.TemporaryFile() as said,
            self._start(words, subprocess.DEVNULL, said) as child,
        ):
            try:
                yield from map(json.loads, child.stdout or ())
            except BaseException:
                child.kill()
                raise
            child.wait()
            said.seek(0)
            check(child.returncode, said.read(), has_answered=False)


def check(code: int, said: bytes, *, has_answered: bool) -> None:
    """Logs the command's words, and raises its error. Some commands answer and still exit with another code than 0."""
    plain: list[str] = []
    for line in said.decode(errors="replace").split("\n"):
        if not line.startswith('{"level"'):
            plain += [line] if line.strip() else []
            continue
        message = json.loads(line)
        if message["level"] != "error":
            log(message["level"], message["message"])
        elif BY_KIND.get(message["error"]) is ConsentError:
            raise ConsentError("\n".join(["this run rents machines; pass yes=True to agree to:", *plain]))
        else:
            # Places in text that the caller never saw would only mislead.
            lines = (
                one.split(": ", 1)[-1] if one.startswith("<stdin>:") else one for one in message["message"].split("\n")
            )
            raise BY_KIND.get(message["error"], TowlineError)("\n".join(lines))
    if code == USAGE and not has_answered and plain:
        raise InvalidError(plain[0].removeprefix("error: "))
    if code != 0 and not has_answered:
        raise TowlineError("\n".join(plain) or f"the towline program ended with code {code}")
    for line in plain:
        log("info", line)


def log(level: str, message: str) -> None:
    import logging

    logger = logging.getLogger("towline")
    if not logger.handlers:
        logger.addHandler(logging.NullHandler())
    logger.log(logging.WARNING if level == "warning" else logging.INFO, "%s", message)
