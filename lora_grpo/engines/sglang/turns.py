"""One group as calls to /generate: one call for all first turns, then one for each later turn of an episode.

A call holds all of the episode's ids so far, and the server finds them in its cache. So when a server is
lost, another redoes just the turn that was under way, and no world is asked anything twice.
"""

import asyncio
import base64
import hashlib
import io
from typing import Any

from lora_grpo.engines.sglang.pool import Job, Pool
from lora_grpo.engines.sglang.server import Server
from lora_grpo.errors import RunError, notice
from lora_grpo.layers.models import Base
from lora_grpo.records import Reply, Sampling, World

_LONGEST_REPEAT = 512  # that SGLang allows in a stop pattern


class Turns:
    def __init__(self, pool: Pool, base: Base) -> None:
        self._pool, self._base = pool, base
        self._warned = False

    def encoded_images(self, job: Job) -> list[str]:
        """As the trainer sees them. This is slow, so it is not for the event loop's thread."""
        encoded = []
        for source in job.request.prompt.images:
            assert self._base.images
            file = io.BytesIO()
            self._base.images.open(source).save(file, "PNG", compress_level=1)
            encoded.append("data:image/png;base64," + base64.b64encode(file.getvalue()).decode())
        return encoded

    async def sample(self, job: Job, sampling: Sampling, images: list[str]) -> list[Reply]:
        replies = [Reply([], [], finished=False) for _ in range(sampling.n)]
        await self._take_turn(job, sampling, images, replies, job.request.seed)
        episodes = [
            asyncio.create_task(self._go_on(job, sampling, images, replies[number], world, number))
            for number, world in enumerate(job.request.worlds)
        ]
        try:
            await asyncio.gather(*episodes)
        finally:
            for episode in episodes:
                episode.cancel()  # the others, if one has failed
        return replies

    async def _go_on(
        self, job: Job, sampling: Sampling, images: list[str], reply: Reply, world: World, number: int
    ) -> None:
        """Play an episode from the end of its first turn."""
        # The shield leaves the world's future alone if this episode is cancelled.
        while answer := await asyncio.shield(asyncio.wrap_future(world.answer(reply))):
            if images and self._holds_placeholder(reply.ids + answer):
                reply.finished = False
                return
            reply.add_answer(answer)
            await self._take_turn(job, sampling, images, [reply], _seed(job.request.seed, number, len(reply.ids)))

    async def _take_turn(
        self, job: Job, sampling: Sampling, images: list[str], replies: list[Reply], seed: int
    ) -> None:
        """Add one turn to each of `replies`, which are the same so far."""
        prompt, so_far = job.request.prompt, replies[0].ids
        counts = {"n": len(replies), "max_new_tokens": sampling.max_tokens - len(so_far), "sampling_seed": seed}
        body = {
            "input_ids": [*prompt.bare_ids, *so_far],  # expanded image tokens would hang the server
            "image_data": images or None,
            "sampling_params": _parameters(sampling) | counts,
            "return_logprob": True,
        }
        length = len(prompt.ids) + len(so_far)
        answers, server = await self._pool.generate(job, body)
        for reply, answer in zip(replies, answers, strict=True):
            _add_turn(reply, answer["meta_info"], sampling, server)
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
        found = [str(mark) for mark in marks if mark and str(mark) in text]
        if found and not self._warned:
            self._warned = True
            notice(f"Warning: SGLang cannot go on after {found[0]} in an episode with images, so those are cut off.")
        return bool(found)


def _parameters(sampling: Sampling) -> dict[str, Any]:
    parameters: dict[str, Any] = {"temperature": sampling.temperature, "top_p": sampling.top_p}
    parameters |= {"top_k": -1, "min_p": 0, "repetition_penalty": 1}  # else the model's own defaults would apply
    parameters |= {"stop_token_ids": list(sampling.stop_ids), "ignore_eos": not sampling.stop_ids}
    if sampling.stop_texts:
        # SGLang looks back as many tokens as a text usually takes, and would miss one that is spelt in more.
        # A pattern that never matches has it look back one token for each byte.
        longest = max(len(text.encode()) for text in sampling.stop_texts)
        parameters |= {"stop": list(sampling.stop_texts), "stop_regex": rf"\Z.{{{min(longest, _LONGEST_REPEAT)}}}"}
    return parameters


def _add_turn(reply: Reply, meta: dict[str, Any], sampling: Sampling, server: Server) -> None:
    ending = meta["finish_reason"]
    if ending["type"] == "abort":
        raise server.failure(f"aborted a request: {ending.get('message')}")
    logprobs = [entry[0] for entry in meta["output_token_logprobs"]]
    ids = [entry[1] for entry in meta["output_token_logprobs"]]
    if None in logprobs:
        raise server.failure("returned log-probs that are not numbers, so its weights are broken")
    reply.add_sampled(ids, logprobs)
    reply.finished = ending["type"] == "stop" or ids[-1] in sampling.stop_ids  # at the cap it may say "length"


def _seed(group_seed: int, episode: int, position: int) -> int:
    digest = hashlib.blake2b(repr((group_seed, episode, position)).encode(), digest_size=7).digest()
    return int.from_bytes(digest, "big")
