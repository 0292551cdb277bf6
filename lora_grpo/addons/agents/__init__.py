"""Replies of several turns: --tools, --environment and --agent, on one episode loop.

An agent is a coroutine that asks the policy for turns. `episode` hands its requests to the engine, and `tree` keeps
their tokens. There are two agents, and `rollout.episodes` chooses between them:

    tool_agent   ours, for --tools and --environment. It calls the episode directly. `environment` is its instance
    user_agent   the user's, for --agent. It calls through `endpoint`, an HTTP server that speaks `openai_api`

The user's tools, environment and agent run in the host (see `lora_grpo.workers`). `hosted` is all that is sent there.
"""
