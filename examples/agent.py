"""An ordinary tool loop around the `openai` client. `agent.sh` trains it as it stands.

It is a program too, which finds its server as any client does: echo "What is 2 + 3?" | python examples/agent.py
"""

import json
import re
import sys
from typing import Any

from openai import DefaultHttpxClient, OpenAI

HTTP = DefaultHttpxClient()  # one for all episodes, since each new one loads the certificates again
CALCULATOR: Any = {
    "type": "function",
    "function": {
        "name": "calculator",
        "description": "Add or subtract two whole numbers.",
        "parameters": {
            "type": "object",
            "properties": {"expression": {"type": "string", "description": "The sum."}},
            "required": ["expression"],
        },
    },
}


def calculator(expression: object) -> str:
    parts = re.fullmatch(r"\s*(\d+)\s*([-+])\s*(\d+)\s*", str(expression))  # never eval what a model wrote
    return str(int(parts[1]) + int(parts[2] + parts[3])) if parts else "Write it as 12 + 34."


def solve(messages: list[Any], base_url: str | None = None, api_key: str | None = None) -> str:
    client = OpenAI(base_url=base_url, api_key=api_key, http_client=HTTP)
    for _ in range(2):
        completion = client.chat.completions.create(model="policy", messages=messages, tools=[CALCULATOR])
        message: Any = completion.choices[0].message
        if not message.tool_calls:
            break
        messages.append(message)
        for call in message.tool_calls:
            result = calculator(json.loads(call.function.arguments).get("expression"))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    return message.content or ""


if __name__ == "__main__":
    print(solve([{"role": "user", "content": sys.stdin.read().strip()}]))
