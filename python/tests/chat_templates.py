"""Chat templates that write calls as each family does, with their tokenizers."""

import tokenizers_of_kinds as kinds

TOOLS = "{% for tool in tools or [] %}{{ tool | tojson }}\n{% endfor %}"
BAR, GAP = "\uff5c", "\u2581"
CALLS, CALL, SEP, CALL_END, CALLS_END = (
    f"<{BAR}tool {words}{BAR}>".replace(" ", GAP)
    for words in ("calls begin", "call begin", "sep", "call end", "calls end")
)


def chatml(
    call, first="", between="", last="", tools=TOOLS, thinking=("<think>\n", "\n</think>\n\n"), gap="\n"
):
    """Jinja drops a newline after a block, so literal text goes through expressions."""

    def text(value):
        return "{{ " + repr(value) + " }}"

    return (
        f"{tools}{{% for m in messages %}}<|im_start|>{{{{ m.role }}}}\n"
        f"{{% if m.reasoning %}}{text(thinking[0])}{{{{ m.reasoning }}}}{text(thinking[1])}{{% endif %}}"
        "{{ m.content }}{% for c in m.tool_calls or [] %}{% set f = c.function %}"
        f"{{% if loop.first %}}{{% if m.content %}}{text(gap)}{{% endif %}}{text(first)}"
        f"{{% else %}}{text(between)}{{% endif %}}{call}{{% if loop.last %}}{text(last)}{{% endif %}}"
        "{% endfor %}<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )


NAME, JSON = "{{ f.name }}", "{{ f.arguments | tojson }}"
TAGS = (
    "{% for key, value in f.arguments.items() %}<parameter={{ key }}>\n"
    "{{ value | tojson if value is mapping or (value is sequence and value is not string) else value }}\n"
    "</parameter>\n{% endfor %}"
)
HERMES = chatml(f'<tool_call>\n{{"name": "{NAME}", "arguments": {JSON}}}\n</tool_call>', between="\n")
THINK, DEEPSEEK = ["<think>", "</think>"], [CALLS, CALL, SEP, CALL_END, CALLS_END]
MISTRAL = {"thinking": ("[THINK]", "[/THINK]"), "gap": ""}

AS_IS = "{{ value if value is string else value | tojson }}"
EACH = "{% for key, value in f.arguments.items() %}"
KIMI = [
    f"<|tool_{each}|>"
    for each in ("calls_section_begin", "call_begin", "call_argument_begin", "call_end", "calls_section_end")
]
GEMMA_VALUE = (
    '{% macro show(v) %}{% if v is string %}<|"|>{{ v }}<|"|>'
    "{% elif v is mapping %}{{ '{' }}{% for k in v %}{{ k }}:{{ show(v[k]) }}"
    "{{ '' if loop.last else ',' }}{% endfor %}}"
    "{% elif v is sequence %}[{% for e in v %}{{ show(e) }}{{ '' if loop.last else ',' }}{% endfor %}]"
    "{% elif v is none %}None{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
)
HARMONY = (
    TOOLS + "{% for m in messages %}{% set head = '<|start|>' + m.role %}"
    "{% if m.tool_calls and m.thinking and m.content %}{{ raise_exception('one or the other') }}{% endif %}"
    "{% if m.thinking %}{{ head }}<|channel|>analysis<|message|>{{ m.thinking }}<|end|>{% endif %}"
    "{% if m.content and m.tool_calls %}"
    "{{ head }}<|channel|>commentary<|message|>{{ m.content }}<|end|>{% endif %}"
    "{% if m.tool_calls %}{% set f = m.tool_calls[0].function %}"
    f"{{{{ head }}}} to=functions.{NAME}<|channel|>commentary json<|message|>{JSON}<|call|>"
    "{% else %}{{ head }}<|message|>{{ m.content }}<|end|>{% endif %}"
    "{% endfor %}{% if add_generation_prompt %}<|start|>assistant{% endif %}"
)

# A template, its plain added tokens, and its special ones.
DIALECTS = {
    "Hermes": (HERMES, [*THINK, "<tool_call>", "</tool_call>"], []),
    "Qwen XML": (
        chatml(f"<tool_call>\n<function={NAME}>\n{TAGS}</function>\n</tool_call>", between="\n"),
        [*THINK, "<tool_call>", "</tool_call>"],
        [],
    ),
    "GLM": (
        chatml(
            f"<tool_call>{NAME}{EACH}<arg_key>{{{{ key }}}}</arg_key>"
            f"<arg_value>{AS_IS}</arg_value>{{% endfor %}}</tool_call>"
        ),
        [*THINK, "<tool_call>", "</tool_call>", "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"],
        [],
    ),
    "MiniMax": (
        chatml(
            f'<invoke name="{NAME}">\n{EACH}<parameter name="{{{{ key }}}}">{AS_IS}</parameter>\n'
            "{% endfor %}</invoke>\n",
            "<minimax:tool_call>\n",
            last="</minimax:tool_call>",
        ),
        [*THINK, "<minimax:tool_call>", "</minimax:tool_call>"],
        [],
    ),
    "Gemma": (
        GEMMA_VALUE
        + chatml(
            f"<|tool_call>call:{NAME}{{{{ show(f.arguments) }}}}<tool_call|>",
            thinking=("<|channel>thought\n", "\n<channel|>"),
            gap="",
        ),
        [],
        ["<|tool_call>", "<tool_call|>", '<|"|>', "<|channel>", "<channel|>"],
    ),
    "harmony": (
        HARMONY,
        [],
        [f"<|{each}|>" for each in ("start", "channel", "constrain", "message", "end", "call")],
    ),
    "Kimi": (
        chatml(f"{KIMI[1]}{{{{ c.id }}}}{KIMI[2]}{JSON}{KIMI[3]}", KIMI[0], last=KIMI[4]),
        THINK + KIMI,
        [],
    ),
    # It only tells of calls.
    "Granite": (
        chatml(
            "", tools=TOOLS + "{% if tools %}Write <|tool_call|> followed by a JSON list.{% endif %}", gap=""
        ),
        THINK,
        ["<|tool_call|>"],
    ),
    # It takes arguments only as text, and shows no tools.
    "DeepSeek V3": (
        chatml(
            f"{CALL}function{SEP}{NAME}\n```json\n{{{{ '' + f.arguments }}}}\n```{CALL_END}",
            CALLS,
            "\n",
            CALLS_END,
            "",
        ),
        THINK + DEEPSEEK,
        [],
    ),
    "DeepSeek V3.1": (
        chatml(f"{CALL}{NAME}{SEP}{JSON}{CALL_END}", CALLS, "", CALLS_END),
        THINK + DEEPSEEK,
        [],
    ),
    "Mistral": (
        chatml(f"[TOOL_CALLS]{NAME}[ARGS]{JSON}", **MISTRAL),
        [],
        ["[TOOL_CALLS]", "[ARGS]", "[THINK]", "[/THINK]"],
    ),
    "Mistral's list": (
        chatml(
            "{% if c.id | length != 9 %}{{ raise_exception('an id has nine letters') }}{% endif %}"
            f'{{"name": "{NAME}", "arguments": {JSON}, "id": "{{{{ c.id }}}}"}}',
            "[TOOL_CALLS] [",
            ", ",
            "]",
            **MISTRAL,
        ),
        [],
        ["[TOOL_CALLS]", "[THINK]", "[/THINK]"],
    ),
    "Llama": (chatml(f'{{"name": "{NAME}", "parameters": {JSON}}}'), [], ["<|python_tag|>"]),
    "its own": (
        chatml(f"<|use|>{NAME}<|with|>{JSON}<|done|>", gap=""),
        THINK,
        ["<|use|>", "<|with|>", "<|done|>"],
    ),
}

RESPONSE_TEMPLATE = {
    "start_anchor": "<|im_start|>assistant\n",
    "fields": {
        "thinking": {"open": "<think>", "close": "</think>"},
        "tool_calls": {
            "open_pattern": r"<\|use\|>(?P<name>[^<]+)<\|with\|>",
            "close": "<|done|>",
            "repeats": True,
            "content": "json",
            "transform": {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}},
        },
        "content": {"close": "<|im_end|>"},
    },
}


def tokenizer_of(dialect):
    template, plain, special = DIALECTS[dialect]
    tokenizer = kinds.byte_level(template, plain)
    tokenizer.add_tokens(special, special_tokens=True)
    if dialect == "its own":
        tokenizer.response_template = RESPONSE_TEMPLATE
    return tokenizer
