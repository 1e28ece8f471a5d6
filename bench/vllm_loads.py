"""vLLM's side of loads.py, on its dummy weights. Usage: vllm_loads.py FOLDER bf16|fp8 LOADS OUT"""

import importlib
import json
import os
import random
import sys
import time
from pathlib import Path

OFFLINE = {
    "HF_HUB_OFFLINE": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
}
_E4M3 = {"num_bits": 8, "type": "float", "symmetric": True}
FP8 = {
    "quant_method": "compressed-tensors",
    "format": "float-quantized",
    "quantization_status": "compressed",
    "ignore": ["lm_head"],
    "config_groups": {
        "layers": {
            "targets": ["Linear"],
            "weights": _E4M3 | {"strategy": "channel"},
            "input_activations": _E4M3 | {"strategy": "token", "dynamic": True},
        }
    },
}


def main(folder: str, weights: str, loads: str, out: str) -> None:
    os.environ.update(OFFLINE, VLLM_ENABLE_V1_MULTIPROCESSING="0")
    file = Path(folder) / "config.json"
    config = json.loads(file.read_bytes()) | {"architectures": ["Qwen3ForCausalLM"], "dtype": "bfloat16"}
    file.write_text(
        json.dumps(config | ({"quantization_config": FP8} if weights == "fp8" else {})), encoding="utf-8"
    )
    begin = time.perf_counter()
    vllm = importlib.import_module("vllm")
    engine = vllm.LLM(
        folder,
        load_format="dummy",
        skip_tokenizer_init=True,
        max_model_len=4096,
        max_num_seqs=1024,
        enable_prefix_caching=False,
    )
    start = round(time.perf_counter() - begin)

    def rate(requests: int, tokens: int) -> int:
        prompts = [
            {"prompt_token_ids": random.choices(range(config["vocab_size"]), k=tokens)}
            for _ in range(requests)
        ]
        greedy = vllm.SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True, detokenize=False)
        begin = time.perf_counter()
        engine.generate(prompts, greedy, use_tqdm=False)
        return round(requests * tokens / (time.perf_counter() - begin))

    rate(20, 8)
    rates = [rate(*load) for load in json.loads(loads)]
    Path(out).write_text(
        json.dumps({"version": vllm.__version__, "start": start, "rates": rates}), encoding="utf-8"
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
