class FailAfter:
    arguments = ("fail_after",)

    def __init__(self, xargs, tokenizer):
        self.limit = xargs["fail_after"]

    def __call__(self, prompt, output, logits):
        if len(output) >= self.limit:
            raise KeyError("on purpose")
