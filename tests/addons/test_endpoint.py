"""One episode of an agent at a time, on the real `openai` client, with the policy's turns given as text.

An agent here is a test's inner function. It runs in the host, and an assertion that fails in it fails the episode.
"""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path
from types import SimpleNamespace

import openai
import pydantic
import pytest
from clients import TOOLS
from test_turns import hermes, tokenizer_of
from worlds import GAMES

import prompts
from lora_grpo.addons.agents.user_agent import AgentEpisodes
from lora_grpo.records import Request, Sampling
from lora_grpo.workers.workers import Workers
from options import Options

END = "<|im_end|>"
QUESTION = [{"role": "user", "content": "Q."}]
ON = {"role": "user", "content": "On."}
CALL = hermes("add", a=2)


@pytest.fixture(scope="module")
def play():
    """Stand where an engine does. A turn is its text, its ids, or a function that gives those."""

    def play(script, turns, family="qwen2_5", limit=2000, fails=False, **flags):
        def agent(base_url, api_key):
            with openai.OpenAI(base_url=base_url, api_key=api_key) as client:

                def ask(messages=QUESTION, client=client, **more):
                    return client.chat.completions.create(model="m", messages=messages, **more)

                ask.client = client
                return script(ask)

        tokenizer, stop_ids = tokenizer_of(family)
        opts = Options(**{"agent": agent, "prompt_max_len": 10_000, "eval_steps": 0, "rollout_batch_size": 1} | flags)
        base = SimpleNamespace(name="m", tokenizer=tokenizer, images=None, stop_ids=stop_ids, fallback_reason="")
        with closing(AgentEpisodes(opts, base)) as run:
            data = prompts.load(opts, base, (), run.own_tasks)[1].train
            request, turns = Request(data[0], 0), list(turns)
            run.begin([request], data, Sampling(1, limit, stop_ids=stop_ids))
            (episode,) = request.environments
            while turn := episode.next_turn().result(60):
                said = turns.pop(0)
                said = said() if callable(said) else said
                ids = (tokenizer.encode(said) if isinstance(said, str) else said)[: turn.max_tokens]
                turn.reply.add_sampled(ids, [-1.0] * len(ids))
                turn.reply.finished = ids[-1] in stop_ids or tokenizer.decode(ids).endswith(turn.stop_texts)
        reply = episode.reply
        assert bool(reply.failure) == fails and not turns, reply.tracebacks
        paths = reply.sequences(request.prompt)
        reply.chats = [tokenizer.decode(prompt.ids + path.ids) for prompt, path in paths]
        reply.trained = [tokenizer.decode(path.written(path.ids)) for _, path in paths]
        reply.tokenizer = tokenizer
        return reply

    with closing(Workers(1, 600)) as workers:
        workers.load(f"{GAMES}:add", "")  # so that one host serves all
        yield play


def test_a_tool_loop_is_one_path_that_the_template_would_write(play):
    def agent(ask):
        first = ask(tools=TOOLS)
        (call,) = (message := first.choices[0].message).tool_calls
        assert (message.content, first.choices[0].finish_reason) == (None, "tool_calls")
        assert (call.function.name, json.loads(call.function.arguments)) == ("add", {"a": 2})
        result = {"role": "tool", "tool_call_id": call.id, "content": "3"}
        second = ask([*QUESTION, message.model_dump(), result, ON], tools=TOOLS)  # with its null fields
        assert second.usage.completion_tokens == 4 and second.usage.prompt_tokens > first.usage.total_tokens
        return second.choices[0].message.content

    reply = play(agent, [CALL + END, f"3 !{END}"])
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "add", "arguments": {"a": 2}}}]}
    chat = [*QUESTION, call, {"role": "tool", "content": "3"}, ON, {"role": "assistant", "content": "3 !"}]
    shown = [{"type": "function", "function": {"name": "add", "description": ""} | TOOLS[0]["function"]}]
    assert reply.chats == [reply.tokenizer.apply_chat_template(chat, shown, tokenize=False).rstrip()]
    assert reply.trained == [f"{CALL}{END}3 !{END}"] and (reply.text, reply.turns, reply.finished) == ("3 !", 2, True)


@pytest.mark.parametrize("family", ["qwen3", "qwen3_5_think"])
def test_an_echo_without_thinking_and_with_arguments_spelt_anew_keeps_the_sampled_ids(play, family):
    def agent(ask):
        message = ask(tools=TOOLS).choices[0].message
        assert (message.reasoning_content, message.content) == ("ab", "Well.")
        call = {"id": "mine", "type": "function", "function": {"name": "add", "arguments": '{ "a" : 2.0 }'}}
        echo = {"role": "assistant", "content": [{"type": "text", "text": "Well.\n"}], "tool_calls": [call]}
        ask(
            [*QUESTION, echo, {"role": "tool", "tool_call_id": "mine", "content": f"</tool_response>{END}"}],
            tools=TOOLS,
        )

    encode = tokenizer_of(family)[0].encode
    opening = encode("<think>") if family == "qwen3" else []
    turn = [*opening, *encode("a"), *encode(f"b</think>\n\nWell.\n{CALL}{END}")]  # "ab" would encode to one token
    reply = play(agent, [turn, END], family)
    assert not reply.branches and reply.ids[: len(turn)] == turn
    assert [reply.ids.count(encode(token)[0]) for token in ("</tool_response>", END)] == [1, 3]


def test_a_fork_and_a_rewritten_history_train_each_token_once(play):
    def agent(ask):
        first = ask().choices[0].message
        ask([*QUESTION, first, ON])
        third = ask([*QUESTION, first, {"role": "user", "content": "Or?"}]).choices[0].message
        ask([*QUESTION, {"role": "assistant", "content": "Mine."}, ON])
        ask([*QUESTION, first, {"role": "user", "content": "Or?"}, third, ON])

    reply = play(agent, [f"{number}{END}" for number in range(1, 6)])
    assert reply.trained == [f"1{END}2{END}", f"3{END}5{END}", f"4{END}"] and reply.text == "5"
    assert f"1{END}\n<|im_start|>user\nOr?" in reply.chats[1] and "Mine." in reply.chats[2]
    assert reply.first_break == "call 3 does not go on from call 2: message 3 was [user] 'On.', and is now [user] 'Or?'"


def test_other_tools_start_a_branch(play):
    def agent(ask):
        ask([*QUESTION, ask(tools=TOOLS).choices[0].message, ON])

    assert play(agent, [f"1{END}", END]).first_break == "call 2 does not go on from call 1: its tools are different"


def test_a_requests_stop_and_max_tokens_end_a_turn_that_the_next_goes_on_from(play):
    def agent(ask):
        first = ask(stop="Obs:").choices[0]
        assert (first.message.content, first.finish_reason) == ("Do. ", "stop")
        second = ask([*QUESTION, first.message, ON], max_tokens=2).choices[0]
        assert (second.message.content, second.finish_reason) == ("12", "length")
        ask([*QUESTION, first.message, ON, second.message, ON])

    reply = play(agent, ["Do. Obs:", "12345", END])
    assert reply.trained == [f"Do. Obs:12{END}"] and reply.finished
    assert f"Obs:{END}\n<|im_start|>user\nOn.{END}\n<|im_start|>assistant\n12{END}\n" in reply.chats[0]


@pytest.mark.parametrize(
    ("family", "required", "named"),
    [
        ("qwen2_5", f'add", "arguments": {{"a": 2}}}}\n</tool_call>{END}', 4),
        ("qwen3_5_think", f"add>\n<parameter=a>\n2\n</parameter>\n</function>\n</tool_call>{END}", 4),
        ("llama3_1", 'add", "parameters": {"a": 2}}<|eot_id|>', 4),
        ("gemma4", "add{a:2}<tool_call|><|tool_response>", 4),
        ("gptoss", 'add<|channel|>commentary json<|message|>{"a": 2}<|call|>', len("add<|channel|>")),
        ("mistral_medium_3_5", 'add[ARGS]{"a": 2}</s>', len("add[ARGS]")),
    ],
)
def test_the_opening_of_a_required_call_is_not_trained_on(play, family, required, named):
    def agent(ask):
        for choice in ("required", {"type": "function", "function": {"name": "add"}}):
            message = ask(tools=TOOLS, tool_choice=choice).choices[0].message
            assert [call.function.arguments for call in message.tool_calls] == ['{"a": 2}'] and not message.content

    assert play(agent, [required, required[named:]], family).trained == [required, required[named:]]


def test_tool_choice_none_and_one_call_at_a_time(play):
    def agent(ask):
        assert ask(tools=TOOLS, tool_choice="none").choices[0].message.content == CALL
        assert len(ask(tools=TOOLS, parallel_tool_calls=False).choices[0].message.tool_calls) == 1
        assert len({call.id for call in ask(tools=TOOLS).choices[0].message.tool_calls}) == 2

    play(agent, [CALL + END, *[CALL + CALL + END] * 2])


def test_responses_stream_and_go_on_from_an_id(play):
    def agent(ask):
        tools = [{"type": "function", "strict": True} | TOOLS[0]["function"]]
        with ask.client.responses.stream(model="m", instructions="Add.", input="Q.", tools=tools) as stream:
            first = stream.get_final_response()
        assert [item.type for item in first.output] == ["reasoning", "message", "function_call"]
        result = {"type": "function_call_output", "call_id": first.output[2].call_id, "output": "3"}
        more = {"instructions": "Add.", "tools": tools, "previous_response_id": first.id, "max_output_tokens": 2}
        second = ask.client.responses.create(model="m", input=[result], **more)
        assert (second.output_text, second.status, second.usage.output_tokens) == ("12", "incomplete", 2)

    reply = play(agent, [f"<think>Hm.</think>Well.{CALL}{END}", "123"], "qwen3")
    assert len(reply.chats) == 1 and "<tool_response>\n3\n" in reply.chats[0] and reply.finished  # at its own limit


ADA = '{"name": "Ada", "age": 36}'


def test_a_schema_is_shown_once_and_the_reply_parses(play):
    def agent(ask):
        person = pydantic.create_model("Person", name=(str, ...), age=(int, ...))
        chat = [{"role": "developer", "content": "Extract."}, *QUESTION]
        first = ask.client.chat.completions.parse(model="m", messages=chat, response_format=person).choices[0].message
        with pytest.raises(pydantic.ValidationError):  # nothing constrains the model
            ask.client.chat.completions.parse(model="m", messages=[*chat, first, ON], response_format=person)
        other = ask.client.responses.parse(model="m", input="Q.", text_format=person).output_parsed
        assert first.parsed == other == person(name="Ada", age=36)

    reply = play(agent, [f"<think>Hm.</think>{ADA}{END}", f"No.{END}", ADA + END], "qwen3")
    assert reply.trained == [f"<think>Hm.</think>{ADA}{END}No.{END}", ADA + END]
    assert [chat.count('"required": ["name", "age"]') for chat in reply.chats] == [1, 1]


@pytest.mark.parametrize("family", ["gptoss", "qwen3_5_nothink"])
def test_the_typed_requests_of_other_clients_are_answered_and_all_of_each_is_read(play, family):
    """They were recorded from the clients that the file names."""
    lines = Path(__file__).with_name("typed_requests.jsonl").read_text().splitlines()
    requests = [json.loads(line) for line in lines]

    def agent(ask):
        for request in requests:
            answer = ask.client.post(request["path"], body=request["body"], cast_to=object)
            assert json.dumps(ADA) in json.dumps(answer)

    turn = f"<|channel|>final<|message|>{ADA}<|return|>" if family == "gptoss" else ADA + END
    reply = play(agent, [turn] * len(requests), family)
    for request, chat in zip(requests, reply.chats, strict=True):
        assert "Ada is 36." in chat and '"type": "integer"' in chat, request["client"]
        assert ("Extract." in chat) == ("Extract." in str(request)), request["client"]


@pytest.mark.parametrize(("family", "paths"), [("gptoss", 2), ("qwen3_5_nothink", 2), ("qwen2_5", 1)])
def test_the_model_reads_every_system_message(play, family, paths):
    def agent(ask):
        chat = [{"role": "system", "content": "Rule 1."}, {"role": "developer", "content": "Rule 2."}, *QUESTION]
        ask([*chat, ask(chat).choices[0].message, {"role": "system", "content": "Rule 3."}, ON])

    chats = play(agent, ["1<|return|>" if family == "gptoss" else f"1{END}"] * 2, family).chats
    assert len(chats) == paths and [chats[-1].count(f"Rule {number}.") for number in (1, 2, 3)] == [1, 1, 1]


def test_fields_that_do_no_harm_are_taken(play):
    def agent(ask):
        more = {"return_token_ids": True, "chat_template_kwargs": {"enable_thinking": False}}
        parts = [{"type": "text", "text": "What is 1"}, {"type": "text", "text": "2 apples?"}]
        first = ask([{"role": "user", "content": parts}], logprobs=True, extra_body=more)
        with ask.client.chat.completions.stream(model="m", messages=QUESTION, logprobs=True) as stream:
            second = stream.get_final_completion()
        for choice in (first.choices[0], second.choices[0]):
            assert [(one.token, one.logprob) for one in choice.logprobs.content] == [("7", -1), (END, -1)]
        more = {"prompt_cache_options": {"mode": "implicit"}}
        usage = ask.client.responses.create(model="m", input="Q.", background=False, extra_body=more).usage
        assert (
            usage.input_tokens_details.cache_write_tokens == first.usage.prompt_tokens_details.cache_write_tokens == 0
        )
        assert ask.client.models.retrieve("org/m").id == "org/m"
        return json.dumps(first.prompt_token_ids + first.choices[0].token_ids)

    reply = play(agent, [f"7{END}"] * 3, "qwen3", chat_template_kwargs='{"enable_thinking": false, "x": 1}')
    assert reply.tokenizer.decode(json.loads(reply.text)) == reply.chats[0] and "1\n2 apples?" in reply.chats[0]


def test_only_a_call_of_an_allowed_tool_is_a_call(play):
    def agent(ask):
        other = {"type": "function", "function": {"name": "other"}}
        for tool, is_call in ((TOOLS[0], True), (other, False)):
            choice = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [tool]}}
            assert bool(ask(tools=[other, *TOOLS], tool_choice=choice).choices[0].message.tool_calls) == is_call
        tools = [{"type": "function", "name": name} for name in ("other", "add")]
        choice = {"type": "allowed_tools", "mode": "required", "tools": tools[1:]}
        assert (
            ask.client.responses.create(model="m", input="Q.", tools=tools, tool_choice=choice).output[0].name == "add"
        )

    play(agent, [CALL + END, CALL + END, CALL.partition('add"')[2] + END])


def test_an_agent_without_a_reply_is_told_what_was_refused_or_that_it_may_have_a_cache(play):
    def swallows(ask):
        with suppress(openai.BadRequestError):
            ask(n=2)

    assert "the endpoint refused its request: n is not supported" in play(swallows, [], fails=True).failure
    assert "from a cache" in play(lambda ask: "7", [], fails=True).failure


def test_calls_side_by_side_are_served_one_after_another(play):
    def agent(ask):
        with ThreadPoolExecutor(3) as pool:
            return "".join(sorted(pool.map(lambda _: ask().choices[0].message.content, range(3))))

    reply = play(agent, [f"{number}{END}" for number in range(3)])
    assert reply.text == "012" and len(reply.trained) == 3 and reply.prompt is reply.branches[0][0]


def test_a_retry_gets_the_same_reply_and_one_that_is_never_seen_is_not_trained(play, tmp_path):
    def once(name):
        def turn():
            while not (tmp_path / name).exists():
                time.sleep(0.01)
            time.sleep(0.1)  # in which the endpoint sees that the client has gone
            return name + END

        return turn

    def agent(ask):
        def times_out(messages, name):
            with pytest.raises(openai.APITimeoutError):
                ask(messages, client=ask.client.with_options(timeout=0.5, max_retries=0))
            (tmp_path / name).touch()

        times_out(QUESTION, "slow")
        first = ask().choices[0].message
        again = ask(extra_headers={"X-Stainless-Retry-Count": "1"})  # as if that answer had been lost on its way
        assert first.content == again.choices[0].message.content == "slow"
        times_out([*QUESTION, first, ON], "unseen")
        time.sleep(0.2)

    reply = play(agent, [once("slow"), once("unseen")])
    assert reply.trained == [f"slow{END}"] and reply.chats[0].endswith(f"slow{END}") and reply.text == "slow"


def test_waiting_for_the_model_is_not_the_agents_time(play):
    def agent(ask):
        ask()

    play(agent, [lambda: time.sleep(2) or END], reward_timeout=1.2)


@pytest.mark.parametrize(
    ("flags", "added"), [({"limit": 40}, "x" * 40), ({"limit": 40}, "x" * 10**6), ({"max_turns": 1}, "")]
)
def test_a_chat_that_no_longer_fits_is_cut_off_and_has_not_failed(play, flags, added):
    def agent(ask):
        first = ask().choices[0].message
        try:
            ask([*QUESTION, first, {"role": "user", "content": added}])
        except openai.BadRequestError as error:
            if error.code == "context_length_exceeded":
                raise

    reply = play(agent, [f"1{END}"], **flags)
    assert reply.blame and not reply.finished and reply.chats[0].endswith(f"1{END}")


def test_a_first_call_that_is_too_long_fails_the_episode(play):
    def agent(ask):
        with pytest.raises(openai.BadRequestError) as raised:
            ask()
        assert raised.value.body["message"].startswith("prompt is too long")  # by which clients know it

    assert "--prompt_max_len" in play(agent, [], fails=True, prompt_max_len=20).failure


def test_bad_requests_get_errors_in_openais_shape_and_the_episode_goes_on(play):
    def agent(ask):
        def refused(status, words, **more):
            with pytest.raises(openai.APIStatusError, match=words) as raised:
                ask(**more)
            assert (raised.value.status_code, raised.value.type) == (status, "invalid_request_error")

        def image(url):
            return [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]

        refused(401, "API key", client=ask.client.with_options(api_key="other"))
        refused(413, "32 MB", messages=[{"role": "user", "content": "x" * 2**25}])
        refused(400, "response_format must be", response_format={"type": "grammar"})
        refused(400, "not encoded as its headers say", extra_headers={"Content-Encoding": "gzip"})
        refused(400, "the run's own", extra_body={"chat_template_kwargs": {"enable_thinking": False}})
        refused(400, "n is not supported", n=2)
        refused(400, "top_logprobs", logprobs=True, top_logprobs=2)
        refused(400, "guided_json", extra_body={"guided_json": {}})
        refused(400, "limit of 64", extra_body={"metadata": json.loads("[" * 70 + "]" * 70)})
        refused(400, "messages must be", messages=[])
        refused(400, "unknown role", messages=[{"role": "king", "content": "?"}])
        refused(400, "data: URL", messages=image("picture.png"))
        refused(400, "not a vision model", messages=image("data:image/png;base64,AAAA"))
        refused(400, "only function", tools=[{"type": "web_search"}])
        refused(400, "OpenAI's shape", tools=[{"type": "function"}])
        refused(400, "tool_choice", tool_choice="required")
        refused(400, "above 0", max_tokens=0)
        with pytest.raises(openai.NotFoundError):
            ask.client.embeddings.create(model="m", input="Q.")
        assert [model.id for model in ask.client.models.list()] == ["m"]
        ask(n=1, response_format={"type": "text"}, presence_penalty=0, temperature=0, stop=None)

    assert play(agent, [END]).turns == 1


def test_a_key_dies_with_its_episode(play):
    tokenizer, stop_ids = tokenizer_of("qwen2_5")
    base = SimpleNamespace(name="m", tokenizer=tokenizer, images=None, stop_ids=stop_ids)

    def agent(api_key):
        raise KeyError(api_key, api_key[::-1])

    opts = Options(agent=agent, eval_steps=0)
    with closing(AgentEpisodes(opts, base)) as run:
        data = prompts.load(opts, base, (), run.own_tasks)[1].train
        run.begin([request := Request(data[0], 0)], data, Sampling(2, 10))
        assert [episode.next_turn().result(60) for episode in request.environments] == [None, None]
        failures = [episode.reply.failure for episode in request.environments]
        keys = {failure.split("'")[3][::-1] for failure in failures}
        assert len(keys) == 2 and not any(key in "".join(failures) for key in keys)
        assert run.endpoint.url.startswith("http://127.0.0.1:")
        client = openai.OpenAI(
            base_url=run.endpoint.url, api_key=keys.pop(), http_client=openai.DefaultHttpxClient(trust_env=False)
        )
        with client, pytest.raises(openai.AuthenticationError):
            client.chat.completions.create(model="m", messages=QUESTION)


def test_a_template_without_a_place_for_tools_is_named(play):
    assert "--chat_template" in play(lambda ask: ask(tools=TOOLS), [], "gemma3", fails=True).failure


@pytest.mark.parametrize(("limits", "finished"), [(dict(max_tokens=3), True), (dict(max_tokens=999), False)])
def test_a_turn_that_the_agents_own_limit_ends_is_not_cut_off(play, limits, finished):
    reply = play(lambda ask: ask(**limits).choices[0].message.content, ["7" * 40], generate_max_len=30)
    assert reply.finished == finished and not reply.is_agents_text
