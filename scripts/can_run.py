"""Whether this Python can do a run: can_run.py [PACKAGE ...] [-- the run's command line]. If not, it says why.

Whatever is installed must be in the range of requirements.txt. The packages that only some runs need may be missing,
unless they are named or the run's options need them.
"""

import contextlib
import importlib.metadata
import io
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
_OPTIONAL = {"bitsandbytes", "datasets", "math-verify", "openai", "plotly"}
_TEXT_FILES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv")


def why_not(named: list[str], command: list[str]) -> str:
    if sys.version_info < (3, 11):  # noqa: UP036
        return "it is older than Python 3.11"
    try:
        from packaging.requirements import Requirement
    except ImportError:  # transformers would have brought it
        return "it lacks the packages of requirements.txt"
    missing = set()
    for line in (ROOT / "requirements.txt").read_text().splitlines():
        if line and not line.startswith("#"):
            wanted = Requirement(line)
            try:
                version = importlib.metadata.version(wanted.name)
            except importlib.metadata.PackageNotFoundError:
                missing.add(wanted.name)
                continue
            if not wanted.specifier.contains(version, prereleases=True):
                return f"it has {wanted.name} {version}, and the recipe needs {line}"
    lacking = missing - (_OPTIONAL - set(named))
    if missing and command and not lacking:
        lacking = missing & _needed_by(command)
    return f"it lacks {', '.join(sorted(lacking))}" if lacking else ""


def _needed_by(command: list[str]) -> set[str]:
    """Only the data can tell whether math-verify is needed, so the run itself says that."""
    sys.path.insert(0, str(ROOT))
    from lora_grpo.arithmetic import ARITHMETIC
    from lora_grpo.errors import RunError
    from options import Options

    script = next(place for place, word in enumerate(command) if word.endswith(".py"))  # torchrun's flags come first
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            opts = Options.parse(command[script + 1 :])
    except (RunError, SystemExit):  # a mistake or --help, which the run answers
        return set()
    sources = [source.strip() for text in (opts.prompt_data, *opts.eval_data) for source in text.split(",")]
    needs = {
        "bitsandbytes": opts.load_in_4bit or opts.init_lora_weights == "loftq",
        "datasets": not all(source == ARITHMETIC or _is_text(Path(source).expanduser()) for source in sources),
        "openai": opts.has_reward("judge"),
        "plotly": opts.mode == "report",
    }
    return {package for package, is_needed in needs.items() if is_needed}


def _is_text(source: Path) -> bool:
    if source.is_dir():
        return not any(file.suffix in (".parquet", ".arrow") for file in source.rglob("*"))
    return source.suffix.lower() in _TEXT_FILES


if __name__ == "__main__":
    words = sys.argv[1:]
    dashes = words.index("--") if "--" in words else len(words)
    if reason := why_not(words[:dashes], words[dashes + 1 :]):
        sys.exit(f"{sys.executable} cannot do this run, since {reason}. The packages go into .venv.")
