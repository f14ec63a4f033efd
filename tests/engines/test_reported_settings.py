"""What a server reports about itself reaches a run's plan and the comparison of two runs."""

import json

import pytest

from llmbench.config.engine import DEFAULT_MODEL
from tests.commands import attached, llmbench


@pytest.mark.slow
def test_a_comparison_names_a_hidden_batch_limit_and_padded_drafts(serve_toy, tmp_path):
    def sglang(algorithm, max_batch, kv_cache_tokens):
        about = {
            "speculative_algorithm": algorithm,
            "max_total_num_tokens": kv_cache_tokens,
            "internal_states": [{"effective_max_running_requests_per_dp": max_batch}],
        }
        routes = {"/server_info": (200, about), "/flush_cache": (200, "")}
        return serve_toy(owner="sglang", root="toy", speculates=True, routes=routes).url

    (tmp_path / "prompts.jsonl").write_text(json.dumps({"prompt": "Hello there"}) + "\n")
    urls = f"engine.url={sglang('EAGLE', 256, 100_000)},{sglang('NGRAM', 48, 99_000)}"
    workload = ["workload=dataset", f"workload.path={tmp_path}/prompts.jsonl", "workload.output_len=4"]
    quiet = ["mlflow.enabled=false", "preflight=false", "warmup=0"]
    result = llmbench("-m", "engine=sglang", urls, *workload, *quiet, folder=tmp_path / "sweep")

    said = " ".join(result.out.split())
    assert "max_batch went from 256 to 48" in said, result.err
    assert "Compare their tokens per step" in said
    assert "kv_cache_tokens" not in said


@pytest.mark.slow
@pytest.mark.parametrize(("algorithm", "output_len", "longest"), [(None, 2, 506), ("EAGLE", 10, 498)])
def test_a_truncated_row_is_one_that_sglang_accepts(serve_toy, tmp_path, algorithm, output_len, longest):
    """Of 512 tokens, SGLang takes a prompt of 506 at most, and EAGLE reserves 4 more beside the output."""
    about = {"speculative_algorithm": algorithm, "speculative_num_draft_tokens": 4}
    toy = serve_toy(owner="sglang", root=DEFAULT_MODEL, routes={"/server_info": (200, about)})
    (tmp_path / "rows.jsonl").write_text(json.dumps({"prompt": " word" * 600}))  # one token for each word
    workload = ["workload=dataset", f"workload.path={tmp_path}/rows.jsonl", "workload.endpoint=completions"]
    workload += [f"workload.output_len={output_len}", "workload.overflow=truncate"]
    result = llmbench(*attached(toy, "sglang"), *workload, folder=tmp_path / "run")
    assert longest - 2 <= result.summary["total_input_tokens"] <= longest
