"""Tool loops with the real `openai` and `anthropic` clients. All that they get validates as their types."""

import json
import re

import pytest
import scripted
from scripted import ANSWER, BEFORE, CITIES, REASONING
from serving import Server, following

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")

QUESTION = {"role": "user", "content": "How is the weather?"}
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {
    "name": "get_weather",
    "description": "Of a city.",
    "parameters": CITY | {"additionalProperties": False},
}
CLOCK = {
    "name": "get_time",
    "parameters": {"type": "object", "properties": {}, "additionalProperties": False},
}
ARGUMENTS = [{"city": city} for city in CITIES]
CHAT = "/v1/chat/completions"

each_way = pytest.mark.parametrize("stream", [False, True])
strictly_or_not = pytest.mark.parametrize("strict", [False, True])


@pytest.fixture(scope="module")
def server(transformers, openai, tmp_path_factory):
    with Server(scripted.save(tmp_path_factory.mktemp("scripted")), "--cpu", key="secret") as running:
        yield running


@pytest.fixture(scope="module")
def claude(server):
    import anthropic

    return anthropic.Anthropic(
        base_url=f"http://{server.host}:{server.port}", api_key="secret", max_retries=0
    )


def require_types(server, path, body, whole, event):
    """The clients themselves take anything, so this validates the bytes."""
    from pydantic import TypeAdapter

    text = (
        server.send(path, json.dumps(body, default=lambda each: each.model_dump()))
        .getresponse()
        .read()
        .decode()
    )
    if not body["stream"]:
        return [TypeAdapter(whole).validate_json(text, strict=True)]
    found = re.findall(r"^(?:event: (.*)\n)?data: (\{.*)\n\n", text, re.MULTILINE)
    events = [TypeAdapter(event).validate_json(data, strict=True) for _, data in found]
    assert [name for name, _ in found] == [getattr(each, "type", "") for each in events]
    assert len(events) >= 1
    return events


def prompt_text(server, body):
    return server.ask("/detokenize", {"tokens": server.ask("/tokenize", body)[1]["tokens"]})[1]["prompt"]


@each_way
@strictly_or_not
def test_a_loop_of_chat_completions(server, stream, strict):
    from openai.types.chat import ChatCompletion, ChatCompletionChunk

    def ask():
        require_types(server, CHAT, body | {"stream": stream}, ChatCompletion, ChatCompletionChunk)
        if not stream:
            return (
                server.client.chat.completions.parse if strict else server.client.chat.completions.create
            )(**body)
        with server.client.chat.completions.stream(**body) as events:
            return events.get_final_completion()

    tools = [{"type": "function", "function": WEATHER | {"strict": strict}}]
    body = {"model": "m", "messages": [QUESTION], "tools": tools}
    [choice] = ask().choices
    message = choice.message
    assert (message.reasoning, message.reasoning_content, message.content) == (REASONING, REASONING, BEFORE)
    assert [json.loads(call.function.arguments) for call in message.tool_calls] == ARGUMENTS
    assert (choice.finish_reason, len({call.id for call in message.tool_calls})) == ("tool_calls", 2)
    results = [{"role": "tool", "tool_call_id": call.id, "content": "sunny!"} for call in message.tool_calls]
    body["messages"] += [message.model_dump(), *results]
    [choice] = ask().choices
    assert (choice.message.content, choice.message.tool_calls, choice.finish_reason) == (ANSWER, None, "stop")
    shown = prompt_text(server, body)
    assert [shown.count(each) for each in (REASONING, '{"city": "Zürich"}', "sunny!", "Of a city.")] == [
        1,
        1,
        2,
        1,
    ]


@each_way
@strictly_or_not
def test_a_loop_of_responses(server, stream, strict):
    from openai.types.responses import Response, ResponseStreamEvent

    def ask():
        events = require_types(
            server, "/v1/responses", body | {"stream": stream}, Response, ResponseStreamEvent
        )
        if not stream:
            return server.client.responses.parse(**body)
        assert [event.sequence_number for event in events] == list(range(len(events)))
        done = [event.item for event in events if event.type == "response.output_item.done"]
        assert done == events[-1].response.output
        deltas = "".join(event.delta for event in events if event.type == "response.output_text.delta")
        assert deltas == events[-1].response.output_text
        with server.client.responses.stream(**body) as events:
            return events.get_final_response()

    tools = [{"type": "function", "strict": strict} | WEATHER]
    body = {"model": "m", "instructions": "Be brief.", "input": [QUESTION], "tools": tools, "store": False}
    first = ask()
    reasoning, _, *calls = first.output
    assert (reasoning.content[0].text, first.output_text, first.status) == (REASONING, BEFORE, "completed")
    assert [json.loads(call.arguments) for call in calls] == ARGUMENTS
    assert (first.usage.output_tokens, first.usage.output_tokens_details.reasoning_tokens) == (12, 3)
    results = [{"type": "function_call_output", "call_id": call.call_id, "output": "sunny"} for call in calls]
    body["input"] += [*(item.model_dump(warnings=False) for item in first.output), *results]
    second = ask()
    assert (second.output_text, second.usage.input_tokens) == (ANSWER, tokens_of_the_loop(server))


def tokens_of_the_loop(server):
    """As a chat completion has them, since every route is to make the same prompt."""
    calls = [
        {"id": "a", "function": {"name": "get_weather", "arguments": json.dumps(each)}} for each in ARGUMENTS
    ]
    turns = [
        {"role": "system", "content": "Be brief."},
        QUESTION,
        {"role": "assistant", "content": BEFORE, "reasoning_content": REASONING, "tool_calls": calls},
        *[{"role": "tool", "tool_call_id": "a", "content": "sunny"}] * 2,
    ]
    return server.ask("/tokenize", {"messages": turns, "tools": [{"type": "function", "function": WEATHER}]})[
        1
    ]["count"]


@each_way
@strictly_or_not
def test_a_loop_of_messages(server, claude, stream, strict):
    from anthropic.types import Message, RawMessageStreamEvent

    def ask():
        require_types(
            server,
            "/v1/messages",
            body | {"stream": stream, "max_tokens": 99},
            Message,
            RawMessageStreamEvent,
        )
        if not stream:
            return claude.messages.create(**body, max_tokens=99)
        with claude.messages.stream(**body, max_tokens=99) as events:
            return events.get_final_message()

    tools = [
        {
            "name": "get_weather",
            "description": "Of a city.",
            "input_schema": WEATHER["parameters"],
            "strict": strict,
        }
    ]
    system = [{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}]
    body = {"model": "m", "system": system, "messages": [QUESTION], "tools": tools}
    first = ask()
    thought, text, *calls = first.content
    assert (thought.thinking, text.text, first.stop_reason) == (REASONING, BEFORE, "tool_use")
    assert [call.input for call in calls] == ARGUMENTS
    results = [{"type": "tool_result", "tool_use_id": call.id, "content": "sunny"} for call in calls]
    body["messages"] += [
        {"role": "assistant", "content": first.content},
        {"role": "user", "content": results},
    ]
    second = ask()
    assert ([block.text for block in second.content], second.stop_reason) == ([ANSWER], "end_turn")
    assert (
        second.usage.input_tokens
        == claude.messages.count_tokens(**body).input_tokens
        == tokens_of_the_loop(server)
    )


def test_every_tool_choice_on_every_route(server, claude):
    def chat(functions=(WEATHER, CLOCK), **more):
        tools = [{"type": "function", "function": each} for each in functions]
        answer = server.client.chat.completions.create(
            model="m", messages=[QUESTION], tools=tools, temperature=0, **more
        )
        return [call.function.name for call in answer.choices[0].message.tool_calls or []]

    def respond(**more):
        tools = [{"type": "function"} | each for each in (WEATHER, CLOCK)]
        answer = server.client.responses.create(model="m", input="a", tools=tools, temperature=0, **more)
        assert answer.model_dump()["tool_choice"] == more.get("tool_choice", "auto")
        return [item.name for item in answer.output if item.type == "function_call"]

    def message(**choice):
        tools = [{"name": each["name"], "input_schema": each["parameters"]} for each in (WEATHER, CLOCK)]
        answer = claude.messages.create(
            model="m",
            messages=[QUESTION],
            tools=tools,
            max_tokens=999,
            tool_choice=choice,
            extra_body={"temperature": 0},
        )
        return [block.name for block in answer.content if block.type == "tool_use"]

    named, one = {"type": "function", "name": "get_time"}, {"parallel_tool_calls": False}
    assert chat(tool_choice="none") == respond(tool_choice="none") == message(type="none") == []
    assert (
        chat(**one)
        == respond(**one)
        == message(type="auto", disable_parallel_tool_use=True)
        == ["get_weather"]
    )
    assert chat(tool_choice={"type": "function", "function": {"name": "get_time"}}, **one) == ["get_time"]
    assert respond(tool_choice=named, **one) == ["get_time"]
    assert message(type="tool", name="get_time", disable_parallel_tool_use=True) == ["get_time"]
    assert "get_weather" not in respond(
        tool_choice={"type": "allowed_tools", "mode": "auto", "tools": [named]}
    )
    # With no thinking, this model would answer.
    assert chat(reasoning_effort="none") == []
    assert chat([CLOCK], reasoning_effort="none", tool_choice="required", **one) == ["get_time"]


def test_a_grammar_starts_after_the_thinking(server, claude):
    schema = {"enum": ["warm"]}
    message = server.ask(CHAT, {"messages": [QUESTION], "response_format": following(schema)})[1]["choices"][
        0
    ]["message"]
    assert (message["reasoning"], message["content"]) == (REASONING, '"warm"')
    wanted = {"format": {"type": "json_schema", "name": "a", "schema": schema}}
    assert server.client.responses.create(model="m", input="a", text=wanted).output_text == '"warm"'
    del wanted["format"]["name"]
    answer = claude.messages.create(model="m", messages=[QUESTION], max_tokens=99, output_config=wanted)
    assert (answer.content[0].thinking, answer.content[1].text) == (REASONING, '"warm"')


def test_thinking_is_turned_off_as_each_route_says(server, claude):
    for option in (
        {"reasoning_effort": "none"},
        {"chat_template_kwargs": {"enable_thinking": False, "any": 1.5}},
    ):
        assert server.ask(CHAT, {"messages": [QUESTION]} | option)[1]["choices"][0]["message"] == {
            "role": "assistant",
            "content": ANSWER,
        }
    assert (
        server.client.responses.create(model="m", input="a", reasoning={"effort": "none"}).output_text
        == ANSWER
    )
    answer = claude.messages.create(
        model="m", messages=[QUESTION], max_tokens=9, thinking={"type": "disabled"}, stop_sequences=["ny in"]
    )
    assert (answer.content[0].text, answer.stop_reason, answer.stop_sequence) == (
        "It is sun",
        "stop_sequence",
        "ny in",
    )


def test_a_last_message_of_the_assistant_is_continued(server, claude):
    turns = [QUESTION, {"role": "assistant", "content": "It is"}]
    assert (
        claude.messages.create(model="m", messages=turns, max_tokens=9).content[0].text == " sunny in both."
    )
    turns[1]["content"] = "<think>\nI need"
    answer = server.ask(CHAT, {"messages": turns, "continue_final_message": True, "max_tokens": 3})[1]
    assert [answer["choices"][0]["message"][key] for key in ("reasoning", "content")] == [
        " the weather.",
        BEFORE + "\n",
    ]


def test_an_answer_that_is_cut_off_says_so_and_makes_no_call(server):
    answer = server.client.responses.create(
        model="m", input="a", tools=[{"type": "function"} | WEATHER], max_output_tokens=7
    )
    assert (answer.status, answer.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert answer.output_text == BEFORE + '\n<tool_call>\n{"name": "get_weather", "argu'


def test_a_message_may_ask_for_more_than_the_context_has(claude):
    turn = {"role": "user", "content": "a" * 8170}
    answer = claude.messages.create(model="m", messages=[turn], max_tokens=20_000)
    assert answer.stop_reason == "model_context_window_exceeded"
    assert answer.usage.input_tokens + answer.usage.output_tokens == 8192


def test_what_would_change_the_answer_is_refused_in_each_clients_form(server, claude, openai):
    import anthropic

    for more, field in [
        ({"previous_response_id": "resp_1"}, "previous_response_id"),
        ({"tools": [{"type": "web_search"}]}, "tools[0]"),
        ({"truncation": "auto"}, "truncation"),
        ({"tool_choice": "required"}, "tool_choice"),
    ]:
        with pytest.raises(openai.BadRequestError) as caught:
            server.client.responses.create(model="m", input="a", **more)
        assert caught.value.param.startswith(field)
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}
    with pytest.raises(anthropic.BadRequestError, match=r"messages\[0\].content\[0\].*image") as caught:
        claude.messages.create(model="m", max_tokens=1, messages=[{"role": "user", "content": [image]}])
    anthropic.types.ErrorResponse.model_validate(caught.value.body)
    with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
        claude.with_options(api_key="wrong").messages.count_tokens(model="m", messages=[QUESTION])
