"""One SGLang HTTP server: call it, and ask whether it is well."""

import asyncio
import base64
import json
import time
from contextlib import suppress
from typing import Any
from urllib.parse import unquote

from lora_grpo import event_loop
from lora_grpo.cli import values
from lora_grpo.engines.sglang import client
from lora_grpo.errors import RunError, first_line, notice

_CALL_SECONDS = 600
_HEALTH_SECONDS = 30
_KNOCK_SECONDS = 5  # between the checks that a server which owes an answer still takes connections
_SILENT_SECONDS = 60  # after which the user is told what the run waits for


class ServerError(RunError):
    """A server refused a call, or did not answer it."""


class Server:
    """A server that is already running. We never stop it."""

    def __init__(self, url: str, key: str) -> None:
        self.url, self._key = url.rstrip("/"), key
        self._headers = {"Authorization": f"Bearer {key}"} if key else {}
        if login := values.of(url):  # for a proxy in front of it
            if key:
                raise self.failure("has a login in --engine_url, but $SGLANG_ADMIN_API_KEY needs the same header")
            self._headers = {"Authorization": f"Basic {base64.b64encode(unquote(login).encode()).decode()}"}
        self.lock = asyncio.Lock()  # held by calls that must not meet a health check

    async def ask(self, path: str, body: Any = None, timeout: float | None = _CALL_SECONDS) -> Any:
        """GET, or POST `body`. SGLang reports some failures with status 200, so the reply is read too."""
        request = asyncio.create_task(client.request(self.url + path, body, self._headers, timeout))
        try:
            if timeout is not None:  # without one it is sampling, which the pool watches for all calls at once
                await self._attend(request, path)
            status, text = await request
        except OSError as error:
            raise self.failure(f"did not answer {path} ({first_line(error)})") from error
        finally:
            request.cancel()
        answer: Any = text
        with suppress(ValueError):
            answer = json.loads(text)
        if status >= 400 or (isinstance(answer, dict) and answer.get("success") is False):
            hint = "; is $SGLANG_ADMIN_API_KEY its --admin-api-key?" if status in (401, 403) else ""
            raise self.failure(f"refused {path} (HTTP {status}): {text[:500]}{hint}")
        return answer

    async def _attend(self, request: asyncio.Task[Any], path: str) -> None:
        """Wait for the request's end, or raise a ConnectionError if the server stops taking connections.

        After SIGTERM, SGLang ends its scheduler and stops listening, but keeps our connection open for good.
        """
        began, told = time.monotonic(), False
        await asyncio.wait([request], timeout=_KNOCK_SECONDS)
        while not request.done():
            with suppress(TimeoutError):  # it is only busy
                await client.request(self.url + "/model_info", None, {}, _KNOCK_SECONDS)
            if not told and time.monotonic() - began > _SILENT_SECONDS:
                notice(f"Waiting for SGLang at {self.url} to answer {path}.")
                told = True
            await asyncio.wait([request], timeout=_KNOCK_SECONDS)

    def call(self, path: str, body: Any = None, timeout: float | None = _CALL_SECONDS) -> Any:
        """`ask`, from any thread but the event loop's."""
        return event_loop.run(self.ask(path, body, timeout))

    async def healthy(self) -> bool:
        """Whether it has produced any token within about 20 seconds."""
        async with self.lock:
            with suppress(ServerError):
                await self.ask("/health_generate", timeout=_HEALTH_SECONDS)
                return True
        return False

    def failure(self, what: str) -> ServerError:
        return ServerError(f"SGLang at {self.url} {what}")

    def stop(self) -> None:
        pass
