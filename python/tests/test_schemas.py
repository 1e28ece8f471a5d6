"""The server follows a JSON schema, or refuses it before the first token."""

import json
import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction

import pytest
import random_schemas
import tokenizers_of_kinds
from serving import Server, chain_of, following, optional_properties


@pytest.fixture(scope="module")
def server(transformers, openai, tmp_path_factory):
    tokenizer = tokenizers_of_kinds.byte_level(markers=["<think>"])
    with Server(
        tokenizers_of_kinds.save_model(tokenizer, tmp_path_factory.mktemp("bytes")), "--cpu"
    ) as running:
        yield running


def ask(server, schema, **settings):
    body = {"prompt": "a", "max_tokens": 300, "temperature": 5, "response_format": following(schema)}
    return server.ask("/v1/completions", body | settings)


def require_valid(text, schema):
    import jsonschema

    def number(spelt):
        return (
            float(spelt) if len(spelt.lower().partition("e")[2]) > 3 else Fraction(spelt)
        )  # an exponent may be of any size

    exact = json.loads(json.dumps(schema), parse_float=number)
    whole = jsonschema.Draft202012Validator.TYPE_CHECKER.redefine(
        "integer", lambda _, value: type(value) in (int, Fraction, float) and value % 1 == 0
    )
    validator = jsonschema.validators.extend(jsonschema.Draft202012Validator, type_checker=whole)
    validator(exact).validate(json.loads(text, parse_float=number))


def outcomes_of_random_schemas(server, seeds):
    def outcomes(seed):
        schema = random_schemas.schema(random.Random(seed))
        status, answer = ask(server, schema, seed=seed, n=4, stream=False)
        assert status in (200, 400), (seed, schema, answer)
        if status == 400:
            assert answer["error"]["param"] == "response_format"
            assert "after it had begun" not in answer["error"]["message"], (seed, schema, answer)
            return ["refused"]
        for choice in answer["choices"]:
            if choice["finish_reason"] == "stop":
                require_valid(choice["text"], schema)
        return [choice["finish_reason"] for choice in answer["choices"]]

    with ThreadPoolExecutor(4) as pool:
        return Counter(outcome for some in pool.map(outcomes, seeds) for outcome in some)


def test_random_schemas_are_followed_or_refused(server):
    counts = outcomes_of_random_schemas(server, range(300))
    assert counts["stop"] > 300
    assert counts["refused"] > 20


@pytest.mark.parametrize("text", ["say <|im_end|> to end", "<|im_start|>", "a<think>"])
def test_forced_text_that_spells_a_token_is_text(server, text):
    choice = ask(server, {"const": text})[1]["choices"][0]
    assert (json.loads(choice["text"]), choice["finish_reason"]) == (text, "stop")


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "string", "pattern": "^[^ -\U0010ffff]{20}$"},
        {"type": "integer", "minimum": 2**53 + 1, "maximum": 2**53 + 9},
    ],
)
def test_a_schema_that_llguidance_would_widen_is_followed(server, schema):
    for choice in ask(server, schema, n=8, seed=1)[1]["choices"]:
        require_valid(choice["text"], schema)


def nested(depth):
    return {"type": "array", "items": nested(depth - 1)} if depth > 1 else {"type": "null"}


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        (chain_of(1000), "too deep"),
        (optional_properties(600), "400 properties that are not required"),
        (nested(65), "nest 64 deep"),
        ({"enum": ["a" * 600_000]}, "524288 bytes"),
        ({"const": 2**53 + 1}, "within 2^53"),
        ({"type": "object", "minProperties": 2}, "minProperties"),
        ({"$ref": "#"}, "no way out"),
        ({"type": "object", "properties": {"a": {"$ref": "#"}}, "required": ["a"]}, "no way out"),
        (
            {"allOf": [{"anyOf": [{"required": [f"a{i}"]}, {"required": [f"b{i}"]}]} for i in range(30)]},
            "too large",
        ),
        ({"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}, "x-guidance"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_schema_past_the_limits_is_refused_before_a_stream_begins(server, schema, cause):
    status, answer = ask(server, schema, stream=True)
    assert (status, cause in answer["error"]["message"]) == (400, True), answer
    assert ask(server, {"type": "null"})[1]["choices"][0]["text"] == "null"


@pytest.mark.parametrize(
    "schema",
    [
        chain_of(100),
        optional_properties(400),
        nested(64),
        {"enum": [f"value {i * 7919}" for i in range(10_000)]},
    ],
    ids=["chain", "optional", "nested", "enum"],
)
def test_one_within_them_is_followed(server, schema):
    status, answer = ask(server, schema, max_tokens=4000, seed=1)
    assert (status, answer["choices"][0]["finish_reason"]) == (200, "stop")
    require_valid(answer["choices"][0]["text"], schema)
