"""The HTTP server that the user's agent talks to. It turns each request into a call of `Episode.ask`.

It listens on loopback. Each episode has a random key of its own, so a request's key says whose episode it is.
"""

import json
import resource
import secrets
from collections.abc import Iterable
from dataclasses import dataclass, field

from aiohttp import web
from aiohttp.http import HttpProcessingError

from lora_grpo import event_loop
from lora_grpo.addons.agents import openai_api
from lora_grpo.addons.agents.episode import Episode, EpisodeOver
from lora_grpo.addons.agents.hosted import KEY_PREFIX
from lora_grpo.addons.agents.openai_api import ApiError, Body
from lora_grpo.addons.agents.tree import Answer, ChatRequest, ContextOverflow
from lora_grpo.data import limits
from lora_grpo.errors import first_line
from lora_grpo.records import Message

_MOST_BYTES = 32 * 2**20  # of a request; images take most
_SOCKETS = 16384  # an episode may have several calls under way
_CHAT, _RESPONSES, _MODELS = "/v1/chat/completions", "/v1/responses", "/v1/models"


@dataclass
class _Caller:
    episode: Episode
    responses: dict[str, list[Message]] = field(default_factory=dict)  # for previous_response_id


class Endpoint:
    """Making it starts it; leave it with `close`."""

    def __init__(self, model: str, template_kwargs: Body) -> None:
        self._model, self._template_kwargs = model, template_kwargs
        self._callers: dict[str, _Caller] = {}  # by key
        self._open_files = resource.getrlimit(resource.RLIMIT_NOFILE)
        event_loop.allow_sockets(_SOCKETS)
        self._runner = event_loop.run(self._start())
        self.url = f"http://127.0.0.1:{self._runner.addresses[0][1]}/v1"

    def admit(self, episode: Episode) -> str:
        """A new key, whose requests go to this episode."""
        key = KEY_PREFIX + secrets.token_hex(24)
        self._callers[key] = _Caller(episode)
        return key

    def revoke(self, key: str) -> None:
        self._callers.pop(key, None)

    def close(self) -> None:
        event_loop.run(self._runner.cleanup())
        resource.setrlimit(resource.RLIMIT_NOFILE, self._open_files)

    async def _start(self) -> web.BaseRunner:
        # A handler is cancelled when its client hangs up. That is how an episode knows which replies were not seen.
        runner = web.ServerRunner(web.Server(self._handle, handler_cancellation=True), shutdown_timeout=1)
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0, backlog=_SOCKETS).start()
        return runner

    async def _handle(self, request: web.BaseRequest) -> web.Response:
        caller = self._callers.get(request.headers.get("Authorization", "").removeprefix("Bearer "))
        try:
            if not caller:
                raise _wrong_key()
            response = await self._respond(request, caller)
        except ApiError as error:
            if caller and not caller.episode.refusal:  # for the run to tell, since the agent may swallow it
                caller.episode.refusal = error
            response = web.json_response(error.body, status=error.status)
        response.force_close()  # agents seldom close their clients, whose sockets would pile up
        return response

    async def _respond(self, request: web.BaseRequest, caller: _Caller) -> web.Response:
        if (request.method, request.path) == ("GET", _MODELS):
            return web.json_response({"object": "list", "data": [openai_api.model(self._model)]})
        if request.method == "GET" and request.path.startswith(f"{_MODELS}/"):  # a request may name any model
            return web.json_response(openai_api.model(request.path.removeprefix(f"{_MODELS}/")))
        if request.method != "POST" or request.path not in (_CHAT, _RESPONSES):
            raise ApiError(f"there is only POST {_CHAT}, POST {_RESPONSES} and GET {_MODELS}", status=404)

        is_chat, history = request.path == _CHAT, []
        try:
            body = {"model": self._model} | await _body(request)
            if not is_chat:
                history = openai_api.read_history(body, caller.responses)
            chat_request = openai_api.read_request(
                body if is_chat else openai_api.as_chat(body, history), self._template_kwargs
            )
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            raise ApiError(f"the request is not in OpenAI's shape: {error!r:.200}") from error
        is_retry = request.headers.get("X-Stainless-Retry-Count", "0") != "0"
        answer = await _answer(caller.episode, chat_request, is_retry)
        wants_tokens = body.get("logprobs") or body.get("return_token_ids")
        if is_chat:
            whole = openai_api.completion(answer, body, caller.episode.tree.tokens(answer) if wants_tokens else None)
            return _stream(openai_api.chunks(whole, body)) if body.get("stream") else web.json_response(whole)
        caller.responses[openai_api.response_id(answer)] = [*history, openai_api.as_message(answer)]
        whole = openai_api.response(answer, body)
        return _stream(openai_api.events(whole)) if body.get("stream") else web.json_response(whole)


async def _answer(episode: Episode, request: ChatRequest, is_retry: bool) -> Answer:
    """With the episode's errors as the API's."""
    try:
        return await episode.ask(request, is_retry)
    except EpisodeOver:
        raise _wrong_key() from None
    except ContextOverflow as error:
        raise ApiError(str(error), "messages", "context_length_exceeded") from None
    except Exception as error:  # chat templates and image decoders raise their own kinds
        raise ApiError(first_line(error), "messages") from None


def _wrong_key() -> ApiError:
    message = "the API key is wrong, or its episode has ended. Use the `api_key` that the agent is called with."
    return ApiError(message, code="invalid_api_key", status=401)


async def _body(request: web.BaseRequest) -> Body:
    try:
        body = json.loads(await request.clone(client_max_size=_MOST_BYTES).read())
    except web.HTTPRequestEntityTooLarge as error:
        raise ApiError(f"the request is larger than the limit of {_MOST_BYTES // 2**20} MB", status=413) from error
    except (web.RequestPayloadError, HttpProcessingError) as error:
        raise ApiError("the request's body is not encoded as its headers say") from error
    try:
        limits.check_row(body)
    except ValueError as error:
        raise ApiError(str(error).replace("the row", "the request")) from error
    body = json.loads(json.dumps(body, ensure_ascii=False).encode(errors="replace"))  # no tokenizer takes a surrogate
    return {name: value for name, value in body.items() if value is not None}


def _stream(events: Iterable[str]) -> web.Response:
    return web.Response(text="".join(events), content_type="text/event-stream")
