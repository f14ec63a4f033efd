"""A logits processor for vLLM, so that the conformance tests can see a custom argument arrive."""

from vllm.v1.sample.logits_processor import AdapterLogitsProcessor


class BanRepeats(AdapterLogitsProcessor):
    """With `no_repeat_ngram_size=1`, no output token comes twice."""

    def is_argmax_invariant(self):
        return False

    def new_req_logits_processor(self, params):
        return _ban_output if (params.extra_args or {}).get("no_repeat_ngram_size") == 1 else None


def _ban_output(output_ids, logits):
    logits[list(output_ids)] = float("-inf")
    return logits
