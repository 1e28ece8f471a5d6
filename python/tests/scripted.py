"""A model whose weights make it think, call a tool twice, and answer once it has the results."""

from itertools import pairwise

import chat_templates
import tokenizers_of_kinds as kinds

REASONING, BEFORE, ANSWER = "I need the weather.", "Let me look.", "It is sunny in both."
CITIES = ["Paris", "Zürich"]

_CALLING = [
    "<think>",
    "\nI need",
    " the weather.\n",
    "</think>",
    "\n\nLet me look.\n",
    "<tool_call>",
    '\n{"name": "get_weather", "argu',
    'ments": {"city": "Paris"}}\n</tool_',
    'call>\n<tool_call>\n{"name": "get_weather"',
    ', "arguments": {"city": "Zürich"}}\n',
    "</tool_call>",
]
_ANSWERING = ["It is", " sunny", " in both."]


def save(folder):
    """Each token alone decides the next, so a prompt ends in a tab where the model is to answer."""
    import torch
    from safetensors.torch import load_file, save_file

    ending = "{% if messages[-1].role == 'tool' or enable_thinking is false %}{{ '\t' }}{% endif %}"
    tokenizer = kinds.byte_level(chat_templates.HERMES + ending, _CALLING + _ANSWERING)
    kinds.save_model(tokenizer, folder, tie_word_embeddings=False, max_position_embeddings=8192)
    weights = {name: torch.zeros_like(each) for name, each in load_file(folder / "model.safetensors").items()}
    weights["model.norm.weight"] += 1
    follows = {}
    for script in (["\n", *_CALLING, "<|im_end|>"], ["\t", *_ANSWERING, "<|im_end|>"]):
        tokens = [token for piece in script for token in tokenizer.encode(piece)]
        follows |= pairwise(tokens)
    for dim, (token, following) in enumerate(follows.items()):
        weights["model.embed_tokens.weight"][token, dim] = 1
        weights["lm_head.weight"][following, dim] = 8
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder
