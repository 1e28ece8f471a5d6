"""Writes the table and the chart of docs/performance.md from docs/performance.json."""

import json
from pathlib import Path
from statistics import geometric_mean
from typing import Any

DOCS = Path(__file__).resolve().parent.parent / "docs"
RESULTS = DOCS / "performance.json"
PAGE = DOCS / "performance.md"
BEGIN, END = "<!-- begin: written by bench/render.py -->", "<!-- end -->"
PUBLISHED_LENGTH = 4.07
LOAD_WORDS = {
    "chat_1": "One client, with 1,000 tokens in and 200 out",
    "chat_8": "8 clients send 16 chats of mixed lengths",
    "chat_64": "64 clients send 192 of those",
    "long_32k": "32,000 tokens in and 128 out",
    "agents": "8 agents take 5 turns, from 12,000 tokens on",
    "shared_8k": "128 questions on a document of 8,000 tokens",
    "rollouts": "24 prompts, each with 8 samples of 500 tokens",
    "json_32": "32 clients with a JSON schema",
}

Row = dict[str, Any]


def peer_times(case: Row) -> list[float]:
    return [time for name, time in case["microseconds"].items() if not name.startswith("kjit")]


def speedup(case: Row) -> float:
    return float(min(peer_times(case)) / case["microseconds"]["kjit"])


def three_digits(value: float) -> str:
    return f"{float(f'{value:.3g}'):,g}"


def table(op: str, cases: list[Row]) -> list[str]:
    names = list(dict.fromkeys(name for case in cases for name in case["microseconds"]))
    rates = {"bytes": "TB/s"} | ({"flops": "TFLOP/s"} if cases[0]["flops"] else {})
    rows = [
        [f"`{op}`", *names, *(f"kjit, {unit}" for unit in rates.values()), "kjit against the best peer"],
        ["---"] + ["--:"] * (len(names) + len(rates) + 1),
    ]
    for case in cases:
        times = case["microseconds"]
        cells = [f"{times[name]:,.1f}" if name in times else "" for name in names]
        cells += [three_digits(case[work] / times["kjit"] / 1e6) for work in rates]
        rows.append([case["shape"], *cells, f"{speedup(case):.2f}x" if peer_times(case) else ""])
    return [f"| {' | '.join(row if peer_times(cases[0]) else row[:-1])} |" for row in rows]


def decoder_row(run: Row) -> str:
    cells = [f"{run[key]:,}" if key in run else "" for key in ("prompt", "prefill", "composed", "megakernel")]
    return f"| {run['shape']}{', sampled' if run['sampled'] else ''} | {' | '.join(cells)} |"


def decoder_table(decoder: Row, gpu: str) -> list[str]:
    peer, first, scoring = decoder["transformers"], decoder["first_token_seconds"], decoder["scoring"]
    return [
        "## Models",
        "",
        f"The rates of this section and the next two are in tokens a second, on an {gpu}.",
        "",
        "| Shape | Prompt's tokens | Prefill | Decode, composed | Decode, megakernel |",
        "| --- | --: | --: | --: | --: |",
        *map(decoder_row, decoder["rates"]),
        "",
        f"On the first row, transformers {peer['version']} does {peer['prefill']:,} and {peer['decode']}. "
        f"A new process gives a token and ends in {first['warm']} s, or {first['cold']} s with no cache.",
        "",
        "After prompts of 128. The head is in bf16 unless a second format is named. The last column is "
        "what a step that verifies four drafts costs, in plain steps.",
        "",
        "| Shape | Weights | Batch | Prefill | Decode, composed | Decode, megakernel | Four drafts |",
        "| --- | --- |" + " --: |" * 5,
        *(
            f"| {run['shape']} | {run['weights']} | {run['batch']} | {' | '.join(engine_cells(run))} |"
            for run in decoder["batches"]
        ),
        "",
        f"At Qwen3-8B's shape `kjit perplexity` scores {scoring['score']:,.0f} tokens a second, in windows "
        f"of 2,048, whose prefill does {scoring['prefill']:,.0f}. In INT4 and with no cache, a new process "
        f"takes {decoder['cold_int4_seconds']} s to make the weights, compile and generate.",
    ]


def forms_table(rows: list[Row]) -> list[str]:
    def line(row: Row) -> str:
        rates = " | ".join(f"{rate:,}" for rate in (*row["prefill"], *row["decode"], row["sm_86"]))
        return f"| {row['shape']} | {row['weights']} | {rates} | {row['sm_86'] / row['decode'][1]:.2f} |"

    return [
        "One greedy sequence, without and with [the exact head and bf12](megakernel.md#fewer-bytes). "
        "The sm_86 code runs from its PTX on all of the H100's multiprocessors, in 99 KiB, with the exact "
        "head alone.",
        "",
        "| Shape | Weights | Prefill of 2,048, neither | Both | Decode, neither | The exact head | Both "
        "| The sm_86 code | Its share |",
        "| --- | --- |" + " --: |" * 7,
        *map(line, rows),
    ]


def engine_cells(run: Row) -> list[str]:
    rates = [f"{run[key]:,.0f}" if key in run else "" for key in ("prefill", "composed", "megakernel")]
    return [*rates, f"{run['check']:.2f}" if "check" in run else ""]


def drafts_table(rows: list[Row], batch_check: float) -> list[str]:
    def cells(without: int, with_drafts: int) -> str:
        return f"{without:,} | {with_drafts:,} | {with_drafts / without:.2f}"

    return [
        "## Speculative decoding",
        "",
        "SmolLM2-135M-Instruct, greedy, with up to seven drafts from prompt lookup.",
        "",
        "| Prompt | Tokens | Drafts accepted | A `Decoder`, without | With | Ratio "
        "| `kjit serve`, without | With | Ratio |",
        "| --- |" + " --: |" * 8,
        *(
            f"| {row['prompt']} | {row['tokens']} | {row['accepted']} of {row['checked']} "
            f"| {cells(*row['decoder'])} | {cells(*row['served'])} |"
            for row in rows
        ),
        "",
        f"At Qwen3-8B's shape in bf16, a step of 32 sequences with three drafts each costs {batch_check:.2f} "
        "plain steps.",
    ]


def cycles_tables(speculation: Row) -> list[str]:
    def cycle_row(row: Row) -> str:
        work = [row["shape"], row["weights"], row["drafter"] or ""]
        work += [f"{row[key]:,}" for key in ("drafts", "batch", "prompt")]
        times = [row["step"], row["verify"], row["cycle"], (row["cycle"] or row["verify"]) / row["step"]]
        return f"| {' | '.join(work + [f'{time:.2f}' if time else '' for time in times])} |"

    estimate = three_digits(1e3 * PUBLISHED_LENGTH / speculation["cycles"][0]["cycle"])
    return [
        "A cycle drafts, verifies and accepts. These have random weights, and times in milliseconds. "
        "The last column is the cycle, or else verifying alone, in plain steps.",
        "",
        "| Shape | Weights | Drafter | Drafts | Requests | Prompt "
        "| A plain step | Verifying | A cycle | Steps |",
        "| --- | --- | --- |" + " --: |" * 7,
        *map(cycle_row, speculation["cycles"]),
        "",
        f"DeepSpec's paper reports {PUBLISHED_LENGTH} tokens a cycle for DFlash on Qwen3-8B, as the mean of "
        f"nine tasks. With that, an estimate for the first row is {estimate} tokens a second.",
        "",
        "With a DFlash drafter that is always wrong, a `Scheduler` at Qwen3-8B's shape keeps this share of "
        "its plain rate:",
        "",
        "| Weights | Clients | Share |",
        "| --- | --: | --: |",
        *(f"| {row['weights']} | {row['clients']} | {row['share']:.2f} |" for row in speculation["wrong"]),
    ]


def http_loads_table(loads: Row) -> list[str]:
    servers = [name for name in ("kjit", "vllm") if name in loads]

    def row(index: int, name: str) -> str:
        runs = [loads[server][index] for server in servers]
        cells = [f"{run['http']:,.0f}" for run in runs] + [
            f"{runs[0]['http'] / run['http']:.2f}" for run in runs[1:]
        ]
        cells += [
            " / ".join(f"{run[key][which]:,.0f}" for run in runs)
            for key, which in (("first", 0), ("between", 1))
        ]
        return f"| `{name}` | {LOAD_WORDS[name]} | {' | '.join(cells)} |"

    peer = [f"vLLM {loads['vllm_version']}", "Ratio"] if "vllm" in loads else []
    heads = [
        "Load",
        "What it is",
        "kjit",
        *peer,
        "Median ms to the first token",
        "99th percentile between tokens",
    ]
    return [
        f"| {' | '.join(heads)} |",
        "| --- | --- |" + " --: |" * (len(heads) - 2),
        *(row(index, name) for index, name in enumerate(loads["names"])),
    ]


def cache_tables(fp8: Row, host: Row) -> list[str]:
    return [
        f"A context of 32,000 tokens at Qwen3-8B's shape comes back from host memory in {host['seconds']} s, "
        f"and takes {host['computed']} s to compute. Its pages move at {host['rate']} GB/s, where one plain "
        f"copy does {host['copy_rate']}.",
        "",
        "### A cache in FP8",
        "",
        "At Qwen3-8B's shape in INT4, with a prompt of 16,384 tokens:",
        "",
        "| Cache | Prefill | Decode |",
        "| --- | --: | --: |",
        *(f"| `{row['dtype']}` | {row['prefill']:,} | {row['decode']:,} |" for row in fp8["long"]),
        "",
        "At Llama-3.1-8B's shape, with the layers in FP8 too. NVIDIA publishes TensorRT-LLM's figures.",
        "",
        "| Requests x tokens in and out | kjit | TensorRT-LLM |",
        "| --- | --: | --: |",
        *(
            f"| {row['requests']:,} x {row['tokens']:,} | {row['kjit']:,} | {row['published']:,} |"
            for row in fp8["bursts"]
        ),
        "",
        "Over 8,192 tokens of Python's manual, SmolLM2-135M-Instruct's KL from its bf16 cache is "
        f"{fp8['kl']}, and {fp8['kl_at_end']} over the last 1,024. The top token is the same at "
        f"{fp8['same_top']:.1%} of the positions.",
    ]


def serving_tables(serving: Row) -> list[str]:
    def load_row(row: Row) -> str:
        peer = f"{row['vllm']:,} | {row['kjit'] / row['vllm']:.2f}" if "vllm" in row else " | "
        return f"| {row['weights']} | {row['requests']:,} x {row['tokens']:,} | {row['kjit']:,} | {peer} |"

    def invariance_row(row: Row) -> str:
        rates = f"{row['usual']:,} | {row['invariant']:,} | {row['invariant'] / row['usual']:.2f}"
        return f"| {row['shape']} | {' | '.join(f'{size:,}' for size in row['load'])} | {rates} |"

    def http_row(row: Row) -> str:
        rates = f"{row['http']:,.0f} | {row['library']:,.0f} | {row['http'] / row['library']:.2f}"
        return f"| {row['clients']} | {rates} | {' | '.join(map(str, row['first'] + row['between']))} |"

    def structured_row(row: Row) -> str:
        cells = (
            f"{plain:,} | {other:,} | {other / plain:.2f}" for plain, other in (row["all"], row["others"])
        )
        return f"| {'Streamed' if row['stream'] else 'Whole'} | {' | '.join(cells)} |"

    weights = serving["weights"]
    first, (cold, warm) = serving["loads"][0], serving["start"]
    peer = f" vLLM {first['vllm_version']} takes {first['vllm_start']} s to start." if "vllm" in first else ""
    return [
        "## Serving",
        "",
        f"Output tokens a second on an {serving['gpu']}, with the prompts' time included. "
        "`kjit serve` at Qwen3-8B's shape in bf16, with its default settings:",
        "",
        *http_loads_table(serving["http_loads"]),
        "",
        "A `Scheduler` that gets equal requests all at once:",
        "",
        "| Weights | Requests x tokens in and out | kjit | vLLM | Ratio |",
        "| --- |" + " --: |" * 4,
        *map(load_row, serving["loads"]),
        "",
        "| Shape | Requests | Tokens in | Out | Usual | `batch_invariant` | Ratio |",
        "| --- |" + " --: |" * 6,
        *map(invariance_row, serving["invariance"]),
        "",
        f"At Qwen3-8B's shape, `kjit serve` has given its first answer {cold} s after the command with no "
        f"kernel cache, and {warm} s with one.{peer} Streaming, with the times in milliseconds:",
        "",
        "| Clients | HTTP | The library | Ratio | To the first token: median | 99th percentile "
        "| Between tokens: median | 99th percentile |",
        "|" + " --: |" * 8,
        *map(http_row, serving["http"]),
        "",
        "Structured output at Llama-3.2-1B's shape, with SmolLM2's tokenizer:",
        "",
        "| Answers | 128 plain clients | All with a schema | Ratio | 112 of the plain ones "
        "| Beside 16 with a schema | Ratio |",
        "| --- |" + " --: |" * 6,
        *map(structured_row, serving["structured"]),
        "",
        f"At Qwen3-8B's shape, a `Scheduler` takes new weights from the GPU in {weights['update']} s. "
        f"It sleeps in {weights['sleep']} s, and wakes in {weights['wake_up']} s.",
        "",
        *cache_tables(serving["fp8_cache"], serving["host_cache"]),
    ]


def quality_cells(found: Row | None) -> list[str]:
    if found is None:
        return [""] * 3
    return [f"{found['perplexity']:,.2f}", *map(three_digits, found["kl"])]


def format_row(row: Row) -> str:
    cells = quality_cells(row["gptq"]) + quality_cells(row.get("nearest"))
    if speed := row.get("speed"):
        cells += [f"{speed['weight_bytes'] / 1e9:.1f}", *engine_cells(speed)[:3]]
    return f"| `{row['format']}` | {' | '.join(cells)} |"


def formats_tables(formats: list[Row], of_larger: list[Row]) -> list[str]:
    quality = (
        "| Format | GPTQ: perplexity | KL | KL, other text | Nearest: perplexity | KL | KL, other text |"
    )
    larger = ["", "SmolLM2-360M-Instruct, in four bits:", "", quality, "| --- |" + " --: |" * 6]
    larger += map(format_row, of_larger)
    return [
        "## Formats",
        "",
        "Each format's quality is SmolLM2-135M-Instruct's, and its size and speed are at Qwen3-8B's shape.",
        "",
        f"{quality} Weights, GB | Prefill | Decode, composed | Decode, megakernel |",
        "| --- |" + " --: |" * 10,
        *map(format_row, formats),
        *larger,
    ]


def section(results: Row) -> str:
    lines = [*serving_tables(results["serving"]), ""]
    lines += [*decoder_table(results["decoder"], results["models_gpu"]), ""]
    lines += [*forms_table(results["weight_forms"]), ""]
    lines += [*drafts_table(results["drafts"], results["decoder"]["batch_check"]), ""]
    lines += [*cycles_tables(results["speculation"]), ""]
    lines += [*formats_tables(results["formats"], results["formats_360m"]), "", "## Ops", ""]
    lines += [f"Times are in microseconds a call, on an {results['gpu']}; {results['software']}.", ""]
    for op in dict.fromkeys(case["op"] for case in results["cases"]):
        cases = [case for case in results["cases"] if case["op"] == op]
        lines += table(op, cases)
        if len(cases) > 1 and peer_times(cases[0]):
            lines.append(f"\nGeometric mean: {geometric_mean(map(speedup, cases)):.2f}x.")
        lines.append("")
    lines.append(
        f"A Python call of `rms_norm` takes {results['python_call_microseconds']:.1f} us of host time. "
        f"Reading an H of 14,336 columns into a new float64 array takes {results['gram_read_seconds']:.2f} s."
    )
    gptq = (f"{time:.3f} s with {int(inputs):,} inputs" for inputs, time in results["gptq_seconds"].items())
    lines.append(f"GPTQ on a layer of 4,096 outputs takes {', and '.join(gptq)}.")
    compiles = (f"{time:.2f} s in `{op}`" for op, time in results["snippet_compile_seconds"].items())
    lines.append(f"A changed snippet is compiled and loaded in {', '.join(compiles)}.")
    return "\n".join(lines)


def draw(results: Row) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    cases = list(filter(peer_times, results["cases"]))[::-1]
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "kjit", "font.size": 9}):
        figure = Figure(figsize=(8, 0.9 + 0.24 * len(cases)), layout="constrained")
        axes = figure.subplots()
        bars = axes.barh(
            [f"{case['op']}  {case['shape']}" for case in cases], [speedup(case) for case in cases]
        )
        axes.bar_label(bars, fmt="%.2f", padding=3)
        axes.axvline(1, color="black", linewidth=0.8)
        axes.set_xlabel(f"kjit's speed over the best peer's, on {results['gpu']}")
        axes.margins(x=0.08, y=0.01)
        axes.spines[["top", "right"]].set_visible(False)
        figure.savefig(DOCS / "performance.svg", metadata={"Date": None, "Creator": None})


def main() -> None:
    results = json.loads(RESULTS.read_text(encoding="utf-8"))
    page = PAGE.read_text(encoding="utf-8")
    before, after = page[: page.index(BEGIN)], page[page.index(END) :]
    PAGE.write_text(f"{before}{BEGIN}\n{section(results)}\n{after}", encoding="utf-8")
    draw(results)


if __name__ == "__main__":
    main()
