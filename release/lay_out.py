#!/usr/bin/env python3
"""Links the program again, with the functions that the daemon and the daily commands call next to each other.

The kernel maps 64 KiB around each page that is touched. Scattered, 7 MB of functions take over 20 MB of memory.
Usage: lay_out.py FILE, which has what rustc printed for `--print link-args -Csave-temps -Cstrip=none`.
"""

import os
import re
import shlex
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

# Each group begins where the last has ended, so the first touches the fewest pages.
COMMANDS = ["ps", "run --name first -- true", "run --sweep N=1..100 -- true", "status first", "logs first", "ps --all"]


def called(program: str, folder: Path) -> list[set[str]]:
    """The functions that each command has called, and then the server's."""
    env = {"PATH": os.environ["PATH"], "HOME": str(folder), "TOWLINE_HOME": str(folder / "home")}
    work = folder / "work"
    work.mkdir()

    def start(words: str, trace: Path) -> subprocess.Popen[bytes]:
        tool = ["valgrind", "-q", "--tool=callgrind", "--demangle=no", "--compress-strings=no", "--separate-recs=1"]
        return subprocess.Popen([*tool, f"--callgrind-out-file={trace}", program, *words.split()], env=env, cwd=work)

    traces = [folder / f"trace-{number}" for number in range(len(COMMANDS) + 1)]
    with start("server start --foreground", traces[-1]) as server:
        try:
            while not (folder / "home/server.json").exists():
                if server.poll() is not None:
                    sys.exit("the server does not start under valgrind")
                time.sleep(0.1)
            for words, trace in zip(COMMANDS, traces, strict=False):
                if start(words, trace).wait():
                    sys.exit(f"`towline {words}` fails under valgrind")
        finally:
            server.terminate()
    return [set(re.findall(r"^fn=(\S+)$", trace.read_text(), re.MULTILINE)) for trace in traces]


def aliases(program: str) -> dict[str, list[str]]:
    """Equal functions are merged, and their section has the name of any one of them."""
    at: dict[str, list[str]] = defaultdict(list)
    for line in subprocess.check_output(["nm", "--defined-only", program], text=True).splitlines():
        address, _, name = line.split(" ", 2)
        at[address].append(name)
    return {name: names for names in at.values() for name in names}


def linker_script(groups: list[set[str]], names: dict[str, list[str]]) -> str:
    """Zig's linker takes no ordering file."""
    lines = []
    placed: set[str] = set()
    for group in groups:
        new = {alias for name in group for alias in names.get(name, [])} - placed
        placed |= new
        if new:
            lines.append("*(" + "\n".join(f'".text.{name}" ".text.unlikely.{name}"' for name in sorted(new)) + ")")
    if len(placed) < 1000:
        sys.exit(f"the traces name only {len(placed)} of the program's functions; has it been stripped?")
    return "SECTIONS { .text.hot : {\n" + "\n".join(lines) + "\n} } INSERT BEFORE .text;\n"


def main(printed: Path) -> None:
    # It begins with the linker's variables.
    link = ["env", *shlex.split(printed.read_text())]
    program = link[link.index("-o") + 1]
    with tempfile.TemporaryDirectory() as folder:
        # An earlier call has left it without its symbols.
        subprocess.run(link, check=True)
        script = Path(folder, "hot.ld")
        script.write_text(linker_script(called(program, Path(folder)), aliases(program)))
        subprocess.run([*link, f"-Wl,-T,{script}", "-Wl,--strip-all"], check=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
