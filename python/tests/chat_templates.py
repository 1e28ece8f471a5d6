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

# A template, its plain added tokens, and its special ones.
DIALECTS = {
    "Hermes": (HERMES, [*THINK, "<tool_call>", "</tool_call>"], []),
    "Qwen XML": (
        chatml(f"<tool_call>\n<function={NAME}>\n{TAGS}</function>\n</tool_call>", between="\n"),
        [*THINK, "<tool_call>", "</tool_call>"],
        [],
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
