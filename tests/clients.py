"""Agents for a tiny random model, on the real clients. Each returns noise as its reward, and the sum of `usage`."""

import json
import sys
import zlib
from pathlib import Path

ADD = {"name": "add", "parameters": {"type": "object", "properties": {"a": {"type": "integer"}}}}
TOOLS = [{"type": "function", "function": ADD}]


def scored(said, tokens):
    return {"score": zlib.crc32(str(said).encode()) % 100 / 100, "tokens": sum(tokens)}


def add(a: int) -> int:
    """Add one.

    Args:
        a: To what.
    """
    return a + 1


def with_openai(messages, base_url, api_key):
    """Two turns of a tool loop, a fork after the first, and a summary: three paths."""
    from openai import OpenAI

    client, tokens, said = OpenAI(base_url=base_url, api_key=api_key), [], []

    def noted(completion):
        tokens.append(completion.usage.completion_tokens)
        said.append(completion.choices[0].message)

    def ask(messages, **more):
        noted(client.chat.completions.create(model="m", messages=messages, temperature=0, **more))

    tools, usage = [{"type": "function", "function": ADD | {"strict": True}}], {"include_usage": True}
    with client.chat.completions.stream(model="m", messages=messages, tools=tools, stream_options=usage) as stream:
        noted(stream.get_final_completion())
    (first,) = said
    (call,) = first.tool_calls
    answer = {"role": "tool", "tool_call_id": call.id, "content": str(add(**json.loads(call.function.arguments)))}
    ask([*messages, first, answer], tools=tools)
    ask([*messages, first, answer, {"role": "user", "content": "Sure?"}], tools=tools, max_completion_tokens=5)
    ask([{"role": "user", "content": f"Sum up: {first.content}"}])
    return scored([message.content for message in said], tokens)


async def with_agents_sdk(row, base_url, api_key):
    """Three turns, through the API that the row names."""
    if (folder := str(Path(sys.prefix, "agents-sdk"))) not in sys.path:  # it needs a newer openai than SGLang pins
        sys.path.insert(0, folder)
    import agents
    from openai import AsyncOpenAI

    assert agents.trace("any").export() is None  # or its chats would go to OpenAI
    kind = agents.OpenAIChatCompletionsModel if "chat" in row["prompt"] else agents.OpenAIResponsesModel
    responses = []

    class Noting(agents.RunHooks):
        async def on_llm_end(self, context, agent, response):
            responses.append(response)

    async with AsyncOpenAI(base_url=base_url, api_key=api_key) as client:
        agent = agents.Agent(
            name="Adder",
            instructions="Add.",
            model=kind("m", client),
            model_settings=agents.ModelSettings(include_usage=True),
            tools=[agents.function_tool(add)],
            tool_use_behavior=lambda context, results: agents.ToolsToFinalOutputResult(len(responses) == 3, "done"),
        )
        if "stream" in row["prompt"]:
            async for _ in agents.Runner.run_streamed(agent, row["prompt"], hooks=Noting()).stream_events():
                pass
        else:
            await agents.Runner.run(agent, row["prompt"], hooks=Noting())
    said = [item.content for one in responses for item in one.output if item.type == "message"]
    return scored(said, [one.usage.output_tokens for one in responses])


def with_smolagents(row, base_url, api_key):
    """Two steps and a last word. Its own prompts are longer than a tiny model's context."""
    import smolagents

    model = smolagents.OpenAIServerModel("m", api_base=base_url, api_key=api_key)
    prompts = smolagents.EMPTY_PROMPT_TEMPLATES | {"system_prompt": "Add."}
    tool = smolagents.tool(add)
    agent = smolagents.ToolCallingAgent([tool], model, prompt_templates=prompts, max_steps=2, verbosity_level=-1)
    result = agent.run(row["prompt"], return_full_result=True)
    return scored(result.output, [result.token_usage.output_tokens])
