"""Folders as they are published, against transformers on the CPU."""

import json
import shutil

import kjit
import numpy as np
import pytest
from kjit._detokenizer import Detokenizer, Pieces
from kjit._text import load_tokenizer

pytestmark = pytest.mark.usefixtures("transformers")

YARN = {"type": "yarn", "factor": 4.0}
PLAIN = {"rope_type": "default", "rope_theta": 1e4}


def edit(file, changes):
    file.write_text(json.dumps(json.loads(file.read_text(encoding="utf-8")) | changes), encoding="utf-8")


def check_logits(folder):
    from kjit._transformers import Oracle

    prompt = list(range(3, 200, 3))
    decoder = kjit.Decoder(folder, reference=True)
    decoder.prefill(prompt)
    assert np.abs(decoder.logits() - Oracle(folder, None).run(prompt, 1)[1][0].numpy()).max() < 1e-3


@pytest.fixture
def folder(small_model, tmp_path):
    return shutil.copytree(small_model, tmp_path / "model")


@pytest.mark.parametrize(
    "changes",
    [
        {"tie_word_embeddings": True},
        {"hidden_act": "swish"},
        {"rope_parameters": PLAIN, "rope_scaling": YARN},
        {"rope_parameters": PLAIN, "rope_scaling": {}},
        {"rope_scaling": YARN | {"rope_theta": 3e4, "attn_factor": 0.8}},
        {
            "rope_parameters": None,
            "rope_theta": 2e3,
            "rope_scaling": YARN | {"mscale": 1.0, "mscale_all_dim": 0.4},
        },
        {
            "rope_parameters": YARN | {"original_max_position_embeddings": 64},
            "original_max_position_embeddings": 512,
        },
        {"rope_parameters": YARN | {"factor": None, "original_max_position_embeddings": 64, "beta_fast": 0}},
        {"rope_parameters": YARN | {"attention_factor": 1.3, "truncate": False, "beta_slow": 2}},
        {"rope_parameters": PLAIN, "rope_theta": 5.0},
    ],
    ids=json.dumps,
)
def test_a_config_means_what_it_does_to_transformers(folder, changes):
    edit(folder / "config.json", changes)
    check_logits(folder)


@pytest.mark.parametrize("changes", [{"output_gate_type": "sigmoid"}, {"factor": 4.0}], ids=json.dumps)
def test_a_key_that_may_change_the_result_is_an_error(folder, changes):
    edit(folder / "config.json", changes)
    with pytest.raises(kjit.InvalidArgument, match=f'"{next(iter(changes))}" is not supported'):
        kjit.Model(folder, reference=True)


@pytest.mark.parametrize("stored", [["lm_head"], ["lm_head", "model.embed_tokens"]])
def test_a_tied_pair_is_stored_under_either_name_or_both(folder, stored):
    from safetensors.torch import load_file, save_file

    tensors = load_file(folder / "model.safetensors")
    table = tensors.pop("model.embed_tokens.weight")
    save_file(tensors | {f"{name}.weight": table.clone() for name in stored}, folder / "model.safetensors")
    edit(folder / "config.json", {"tie_word_embeddings": True})
    check_logits(folder)


def test_a_tokenizer_saved_by_transformers_gives_its_end_token(transformers, real_model, folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(real_model)
    tokenizer.save_pretrained(folder)
    assert kjit.Decoder(folder, reference=True).end_tokens == [tokenizer.eos_token_id]


def streamed(tokenizer, prompt, tokens):
    detokenizer = Detokenizer(Pieces(tokenizer), prompt)
    return "".join(map(detokenizer.add, tokens)) + detokenizer.finish()


def test_tokenizer_json_wins_over_the_class_that_is_named(real_model, folder):
    from tokenizers import Tokenizer

    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(real_model / name, folder)
    edit(folder / "tokenizer_config.json", {"tokenizer_class": "LlamaTokenizerFast"})
    loaded, text = load_tokenizer(folder), "Two  words,\nand 长江"
    tokens = loaded.encode(text)
    assert tokens == Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text).ids
    assert streamed(loaded, tokens, tokens) == text


def test_text_goes_on_from_a_prompt_that_ends_in_bytes(folder):
    from tokenizers import Tokenizer, decoders
    from tokenizers.models import BPE

    tokenizer = Tokenizer(BPE({f"<0x{byte:02X}>": byte for byte in range(256)}, [], byte_fallback=True))
    tokenizer.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    tokenizer.save(str(folder / "tokenizer.json"))
    loaded = load_tokenizer(folder)
    assert streamed(loaded, loaded.encode("rain 🌧"), "长江 🌊".encode()) == "长江 🌊"


def test_no_weights_are_downloaded_for_a_model_that_is_refused(tmp_path, monkeypatch):
    asked = []

    def download(_name, allow_patterns, **_options):
        asked.extend(allow_patterns)
        return tmp_path

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    (tmp_path / "config.json").write_text('{"model_type": "gpt2"}', encoding="utf-8")
    with pytest.raises(kjit.InvalidArgument, match="gpt2"):
        kjit.Decoder("some/name", reference=True)
    assert asked == ["config.json", "adapter_config.json"]


def test_a_download_follows_the_index(folder, tmp_path, monkeypatch):
    from huggingface_hub.utils import filter_repo_objects
    from safetensors import safe_open

    shard = (folder / "model.safetensors").rename(folder / "layers-[0].safetensors")
    index = {"weight_map": dict.fromkeys(safe_open(shard, "pt").keys(), shard.name)}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index), encoding="utf-8")
    wanted = {"LICENSE", "additional_chat_templates/tools.jinja"}
    for name in (*wanted, "consolidated.safetensors", "original/config.json"):
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).touch()
    names = [str(file.relative_to(folder)) for file in folder.rglob("*") if file.is_file()]

    revisions = set()

    def download(_name, revision, **patterns):
        revisions.add(revision)
        for name in filter_repo_objects(names, **patterns):
            (tmp_path / "copy" / name).parent.mkdir(exist_ok=True)
            shutil.copy(folder / name, tmp_path / "copy" / name)
        return tmp_path / "copy"

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    assert kjit.Model("some/name", reference=True).vocabulary == 1003
    left = {name for name in names if not (tmp_path / "copy" / name).exists()}
    assert left == {"consolidated.safetensors", "original/config.json"}
    assert revisions == {None}
    revisions.clear()
    kjit._hub.resolve_names(kjit._core.parse(["serve", "some/name", "--revision=v2"]))
    assert revisions == {"v2"}


def test_generate_takes_the_spellings_of_transformers_and_vllm(folder):
    edit(folder / "generation_config.json", {"do_sample": True, "temperature": 0.7, "top_p": 0.9})
    decoder = kjit.Decoder(folder, reference=True)

    def run(**options):
        decoder.reset()
        return decoder.generate([1, 2], **{"max_new_tokens": 8} | options)

    greedy = run()
    assert run(do_sample=False, temperature=2) == greedy
    assert run(do_sample=True) == run(temperature=0.7, top_k=50, top_p=0.9) != greedy
    assert (
        run(temperature=2, top_k=-1)
        == run(temperature=2, top_k=None, top_p=None)
        == run(temperature=2, top_k=0)
    )
    assert run(temperature=2, seed=None) != run(temperature=2, seed=None)
    assert run(eos_token_id=greedy[1]) == run(stop_token_ids=[greedy[1]]) == greedy[:2]
    assert run(eos_token_id=[greedy[2]], ignore_eos=True) == greedy
    with pytest.raises(kjit.InvalidArgument, match="not both"):
        run(max_tokens=3)


def test_only_a_false_answer_of_on_token_stops(small_model):
    import torch

    decoder = kjit.Decoder(small_model, reference=True)
    answers = [(False, 1), (np.False_, 1), (torch.tensor(False), 1), (np.True_, 3), (None, 3), (0, 3)]
    for answer, count in answers:
        assert len(decoder.generate([1], max_tokens=3, on_token=lambda _, answer=answer: answer)) == count
    assert len(decoder.generate([1], max_tokens=3, on_token=None)) == 3
