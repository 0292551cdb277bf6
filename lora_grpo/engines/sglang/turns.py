"""One group as calls to /generate: one call for all first turns, then one for each later turn of an episode.

A call holds all of the episode's ids so far, and the server finds them in its cache. So when a server is
lost, another redoes just the turn that was under way, and no environment is asked anything twice.
"""

import asyncio
import base64
import hashlib
import io
import itertools
from concurrent.futures import Future
from typing import Any
from weakref import WeakKeyDictionary

from lora_grpo.engines.sglang.pool import Job, ServerPool
from lora_grpo.engines.sglang.server import Server
from lora_grpo.errors import RunError, notice
from lora_grpo.model.loading import Base
from lora_grpo.records import Prompt, Reply, Sampling, Turn

_LONGEST_REPEAT = 512  # that SGLang allows in a stop pattern


class Turns:
    """It sends token ids and reads token ids. A prompt's images are encoded once, for all of its turns."""

    def __init__(self, pool: ServerPool, base: Base) -> None:
        self._pool, self._base = pool, base
        self._warned = False
        self._images: WeakKeyDictionary[Prompt, asyncio.Task[list[str]]] = WeakKeyDictionary()

    def _encoded_images(self, prompt: Prompt) -> list[str]:
        """As the trainer sees them. This is slow, so it is not for the event loop's thread."""
        encoded = []
        for source in prompt.images:
            assert self._base.images
            file = io.BytesIO()
            self._base.images.open(source).save(file, "PNG", compress_level=1)
            encoded.append("data:image/png;base64," + base64.b64encode(file.getvalue()).decode())
        return encoded

    async def sample(self, job: Job, sampling: Sampling) -> list[Reply]:
        """The job's replies: single turns, or episodes that each go on at their own pace."""
        request = job.request
        if not request.environments:
            replies = [Reply([], [], finished=False) for _ in range(sampling.n)]
            turns = [Turn(request.prompt, reply, sampling.max_tokens, sampling.stop_texts) for reply in replies]
            await self._take_turns(job, sampling, turns, request.seed)
            return replies

        # Where all episodes begin alike, their first turns are one call, which computes the prompt once.
        coming = [environment.next_turn() for environment in request.environments]
        firsts = [turn for future in coming if future.done() and (turn := future.result())]
        if len(firsts) == len(coming) and all(_are_alike(turn, firsts[0]) for turn in firsts):
            await self._take_turns(job, sampling, firsts, request.seed)
            coming = [environment.next_turn() for environment in request.environments]
        episodes = [
            asyncio.create_task(self._play(job, sampling, number, future)) for number, future in enumerate(coming)
        ]
        try:
            await asyncio.gather(*episodes)
        finally:
            for episode in episodes:
                episode.cancel()  # the others, if one has failed
        return [environment.reply for environment in request.environments]

    async def _play(self, job: Job, sampling: Sampling, number: int, coming: Future[Turn | None]) -> None:
        """One episode, from the turn that is coming to its end."""
        for count in itertools.count():
            turn = await asyncio.shield(asyncio.wrap_future(coming))  # that future is not ours to cancel
            if not turn:
                return
            if not (turn.prompt.images and self._holds_placeholder(turn.reply.ids)):
                await self._take_turns(job, sampling, [turn], _seed(job.request.seed, number, count))
            coming = job.request.environments[number].next_turn()

    async def _take_turns(self, job: Job, sampling: Sampling, turns: list[Turn], seed: int) -> None:
        """Sample turns that are alike."""
        prompt, so_far = turns[0].prompt, turns[0].reply.ids
        if prompt.images and prompt not in self._images:
            self._images[prompt] = asyncio.create_task(asyncio.to_thread(self._encoded_images, prompt))
        images = await asyncio.shield(self._images[prompt]) if prompt.images else None
        counts = {"n": len(turns), "max_new_tokens": turns[0].max_tokens, "sampling_seed": seed}
        body = {
            "input_ids": [*prompt.bare_ids, *so_far],  # expanded image tokens would hang the server
            "image_data": images,
            "sampling_params": _parameters(sampling, turns[0].stop_texts) | counts,
            "return_logprob": True,
        }
        length = len(prompt.ids) + len(so_far)
        answers, server = await self._pool.generate(job, body)
        for turn, answer in zip(turns, answers, strict=True):
            _add_turn(turn.reply, answer["meta_info"], sampling, server)
            if (read := answer["meta_info"]["prompt_tokens"]) != length:
                raise RunError(
                    f"SGLang reads {prompt.where} as {read} tokens, and the trainer as {length}: "
                    "they scale its images differently. Set a --max_pixels within the limits of both."
                )

    def _holds_placeholder(self, ids: list[int]) -> bool:
        """Given images, SGLang decodes the ids and wants an image for each placeholder, even one that is spelt out."""
        assert self._base.images
        text, processor = self._base.tokenizer.decode(ids), self._base.images.processor
        marks = [getattr(processor, f"{kind}_token", None) for kind in ("image", "video", "audio", "boi")]
        if image_id := getattr(self._base.config, "image_token_id", None):
            marks.append(self._base.tokenizer.decode([image_id]))
        if self._base.config.model_type.startswith("qwen"):
            marks.append("<image>")  # SGLang's processor for these families takes it for a placeholder too
        found = [str(mark) for mark in marks if mark and str(mark) in text]
        if found and not self._warned:
            self._warned = True
            notice(f"Warning: SGLang cannot go on after {found[0]} in an episode with images, so those are cut off.")
        return bool(found)


def _are_alike(one: Turn, other: Turn) -> bool:
    is_same_chat = one.prompt is other.prompt and one.reply.ids == other.reply.ids
    return is_same_chat and (one.max_tokens, one.stop_texts) == (other.max_tokens, other.stop_texts)


def _parameters(sampling: Sampling, stop_texts: tuple[str, ...]) -> dict[str, Any]:
    parameters: dict[str, Any] = {"temperature": sampling.temperature, "top_p": sampling.top_p}
    parameters |= {"top_k": -1, "min_p": 0, "repetition_penalty": 1}  # else the model's own defaults would apply
    parameters |= {"stop_token_ids": list(sampling.stop_ids), "ignore_eos": not sampling.stop_ids}
    if stop_texts:
        # SGLang looks back as many tokens as a text usually takes, and would miss one that is spelt in more.
        # A pattern that never matches has it look back one token for each byte.
        longest = max(len(text.encode()) for text in stop_texts)
        parameters |= {"stop": list(stop_texts), "stop_regex": rf"\Z.{{{min(longest, _LONGEST_REPEAT)}}}"}
    return parameters


def _add_turn(reply: Reply, meta: dict[str, Any], sampling: Sampling, server: Server) -> None:
    """Append what SGLang has sampled. The ids come from beside the log-probs, so that the two cannot differ."""
    ending = meta["finish_reason"]
    if ending["type"] == "abort":
        raise server.failure(f"aborted a request: {ending.get('message')}")
    logprobs = [entry[0] for entry in meta["output_token_logprobs"]]
    ids = [entry[1] for entry in meta["output_token_logprobs"]]
    if None in logprobs:
        raise server.failure("returned log-probs that are not numbers, so its weights are broken")
    reply.add_sampled(ids, logprobs)
    reply.finished = ending["type"] == "stop" or ids[-1] in sampling.stop_ids  # at the cap it may say "length"


def _seed(group_seed: int, episode: int, turn: int) -> int:
    """It does not depend on the order in which episodes reach the server, so a seeded run repeats."""
    digest = hashlib.blake2b(repr((group_seed, episode, turn)).encode(), digest_size=7).digest()
    return int.from_bytes(digest, "big")
