"""bf12 and the exact head change nothing in a real model."""

import os
from pydoc_data.topics import topics

import kjit
import numpy as np
import pytest

POSITIONS = int(os.environ.get("KJIT_TEST_POSITIONS", "4000"))


@pytest.fixture
def text(transformers, real_model):
    return transformers.AutoTokenizer.from_pretrained(real_model).encode("\n".join(topics.values()))


@pytest.fixture
def without_and_with(torch, real_model, monkeypatch):
    def load(variable, value):
        monkeypatch.setenv(variable, value)
        return kjit.Decoder(real_model, max_context=700)

    return lambda variable: (load(variable, "0"), load(variable, "1"))


def test_bf12_gives_the_same_bits(without_and_with, text):
    def logits_of(decoder, engine):
        decoder.use_engine(engine)
        assert decoder.engine == engine
        decoder.reset()
        decoder.prefill(text[:600])
        rows = [decoder.logits()]
        for token in text[600:640]:
            decoder.step(token)
            rows.append(decoder.logits())
        return np.stack(rows).tobytes()

    plain, packed = without_and_with("KJIT_BF12")
    for engine in ("composed", "megakernel"):
        assert logits_of(packed, engine) == logits_of(plain, engine)


def test_the_exact_head_picks_the_same_tokens(without_and_with, text):
    plain, screened = without_and_with("KJIT_EXACT_HEAD")
    assert screened.engine == "megakernel"
    answers = set()
    for start in range(0, POSITIONS // 2, 50):
        plain.reset()
        screened.reset()
        # The first token comes from the prompt's own logits.
        options = {"max_tokens": 101, "end_tokens": []}
        tokens = plain.generate(text[start : start + 50], **options)
        assert screened.generate(text[start : start + 50], **options) == tokens
        answers.add(tuple(tokens))
    assert len(answers) > POSITIONS // 200
    assert screened.logits().tobytes() == plain.logits().tobytes()
