"""An agent that is a program of its own, in any language: --agent examples/program.py:run"""

import os
import subprocess
import sys
from pathlib import Path
from typing import Any

COMMAND = [sys.executable, str(Path(__file__).with_name("agent.py"))]  # it reads a question, and prints its answer


def run(messages: list[dict[str, Any]], base_url: str, api_key: str) -> str:
    environment = os.environ | {"OPENAI_BASE_URL": base_url, "OPENAI_API_KEY": api_key}
    question = messages[-1]["content"]
    return subprocess.check_output(COMMAND, input=question, env=environment, encoding="utf-8").strip()
