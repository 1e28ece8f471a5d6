"""JSON schemas at random, some of which no value fits."""

NAMES = ["a", "b", "name", "é", "", 'q"', "<|im_end|>", "a/b"]
VALUES = [
    None,
    True,
    0,
    -3,
    2.5,
    1e20,
    "",
    "x",
    "say <|im_end|> to end",
    "<think>",
    "长\n",
    [1],
    {"a": [None]},
]
PATTERNS = [
    "^[a-c]{2,4}$",
    "^\\d+$",
    "ab",
    "^(x|yz)*$",
    "^.$",
    "^[^a]\\w$",
    "^\\s?$",
    '^"\\\\$',
    "(?=a)",
    "[",
]
BOUNDS = [-100, -1, 0, 0.5, 1, 2.25, 7, 1000]


def _some(random, **choices):
    return {key: random.choice(values) for key, values in choices.items() if random.random() < 0.3}


def _part(random, depth):
    def inner():
        return _part(random, depth - 1)

    def several(least=1):
        return [inner() for _ in range(random.randint(least, 3))]

    leaves = ["string", "integer", "number", "boolean", "null", "enum", "const", "$ref", "other"]
    kind = random.choice(
        leaves + ["object"] * 5 + ["array"] * 3 + ["anyOf", "allOf", "oneOf"] if depth else leaves
    )
    if kind == "string":
        more = _some(random, minLength=[0, 1, 3], maxLength=[0, 2, 8], pattern=PATTERNS)
        return {"type": kind} | (more or _some(random, format=["date", "uuid", "ipv4", "time", "unheard-of"]))
    if kind in ("integer", "number"):
        bounds = dict.fromkeys(("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"), BOUNDS)
        return {"type": kind} | _some(random, **bounds, multipleOf=[1, 2, 5, 0.25])
    if kind in ("enum", "const"):
        values = random.sample(VALUES, random.randint(1, 4))
        return {kind: values if kind == "enum" else values[0]} | _some(
            random, type=["string", ["number", "null"]]
        )
    if kind == "$ref":
        return {kind: random.choice(["#", "#/$defs/one", "#/$defs/two", "#/$defs/two", "#/nowhere"])}
    if kind == "other":
        return random.choice([True, False, {}, {"type": ["integer", "null"]}, {"not": {"type": "null"}}])
    if kind == "object":
        names = random.sample(NAMES, random.randint(0, 4))
        return {
            "type": kind,
            "properties": {name: inner() for name in names},
            "required": [name for name in dict.fromkeys([*names, "b"]) if random.random() < 0.5],
            "additionalProperties": random.choice([False, False, inner()]),
        } | random.choice(
            [
                {},
                {},
                _some(
                    random, minProperties=[1, 3], maxProperties=[0, 2], patternProperties=[{"^a": inner()}]
                ),
            ]
        )
    if kind == "array":
        return {"type": kind, "items": inner()} | _some(
            random, minItems=[0, 1, 2], maxItems=[0, 1, 3], prefixItems=[several()]
        )
    return {kind: several()} if kind.endswith("Of") else {"type": kind}


def schema(random):
    root = _part(random, 3)
    return (root if isinstance(root, dict) else {}) | {
        "$defs": {name: _part(random, 1) for name in ("one", "two")}
    }
