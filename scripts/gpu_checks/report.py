"""A line for each check, on the console and in one file that can be attached to a bug."""

import time
from collections import Counter
from pathlib import Path


class Report:
    def __init__(self, file: Path) -> None:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text("")
        self._file, self._began = file, time.monotonic()
        self._counts: Counter[str] = Counter()

    def say(self, text: str) -> None:
        print(text, flush=True)
        self._write(text)

    def ok(self, name: str, figures: str) -> None:
        self._line("ok", name, figures)

    def skipped(self, name: str, reason: str) -> None:
        self._line("skipped", name, reason)

    def failed(self, name: str, cause: str, details: str = "") -> None:
        """`details` go to the file alone."""
        self._line("FAILED", name, cause)
        for line in details.splitlines():
            self._write(f"    | {line}")

    def finish(self) -> int:
        """The exit status."""
        counts = ", ".join(f"{count} {verdict}" for verdict, count in self._counts.items())
        self.say(f"\n{counts}, in {time.monotonic() - self._began:.0f} s. The report is {self._file}")
        return 1 if self._counts["FAILED"] else 0

    def _line(self, verdict: str, name: str, text: str) -> None:
        self._counts[verdict] += 1
        self.say(f"{verdict:8}{name:36}{text}")

    def _write(self, text: str) -> None:
        with self._file.open("a", encoding="utf-8") as file:  # line by line, since a check may take the machine down
            file.write(text + "\n")
