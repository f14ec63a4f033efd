"""`python -m llmbench.embedded`: load a model and serve it on a loopback port."""

import argparse
import gc
import logging
import os
import socket
import sys
import threading
import time

from llmbench.embedded.options import Options, StartupError


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m llmbench.embedded",
        description="Serve a Hugging Face causal model through an OpenAI-compatible API on 127.0.0.1.",
        argument_default=argparse.SUPPRESS,  # the defaults are those of Options
    )
    add = parser.add_argument
    add("--model", required=True, help="hub name or folder")
    add("--port", required=True, type=int)
    add("--tokenizer", help="hub name or folder (default: the model's)")
    add("--served-model-name", help="the name that requests use (default: --model)")
    add("--device", choices=["auto", "cpu", "cuda"])
    add("--dtype", choices=["auto", "float32", "bfloat16", "float16"])
    add("--max-model-len", type=int, help="context length (default: the model's, if memory allows)")
    add("--max-batch", type=int, help=f"requests that run at once (default: {Options.max_batch})")
    add(
        "--memory-fraction",
        type=float,
        help=f"share of memory for weights and KV cache (default: {Options.memory_fraction})",
    )
    add("--lora", action="append", metavar="NAME=SOURCE", help="a PEFT adapter's folder or hub name")
    add("--speculative-method", metavar="{ngram,draft,eagle}")
    add("--speculative-tokens", type=int, help=f"tokens in a draft (default: {Options.speculative_tokens})")
    add("--speculative-model", help="the draft model or EAGLE head")
    add("--ngram-min", type=int, help=f"shortest suffix to look up (default: {Options.ngram_min})")
    add("--ngram-max", type=int, help=f"longest suffix to look up (default: {Options.ngram_max})")
    add("--logits-processor", action="append", metavar="MODULE:NAME", help="a class that reads vllm_xargs")
    return parser


def parse_adapters(specs: list[str], served_name: str) -> dict[str, str]:
    adapters: dict[str, str] = {}
    for spec in specs:
        name, _, source = spec.partition("=")
        if not name or not source:
            raise StartupError(f"--lora takes NAME=PATH_OR_HUB_ID, got {spec!r}")
        if name in adapters or name == served_name:
            raise StartupError(f"adapter {name!r}: that name is taken; choose another")
        adapters[name] = source
    return adapters


def exit_with_parent(parent_pid: int) -> None:
    while os.getppid() == parent_pid:
        time.sleep(0.2)
    os._exit(1)


def bind(port: int) -> socket.socket:
    """Claim the port before the slow loading. Connections are refused until the server listens."""
    sock = socket.socket()
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        sock.bind(("127.0.0.1", port))
    except (OSError, OverflowError) as error:
        sock.close()
        raise StartupError(f"can't use port {port} ({error}); choose another") from error
    return sock


def main(argv: list[str] | None = None) -> None:
    args = vars(build_parser().parse_args(argv))
    # By default torch's threads spin while they wait for each other. Beside a busy process, the spinning one
    # uses up the time that its partner needs, and a step takes many times as long. torch reads this on import.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    threading.Thread(target=exit_with_parent, args=(os.getppid(),), daemon=True).start()
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("llmbench").setLevel(logging.INFO)
    port, processors = args.pop("port"), args.pop("logits_processor", [])
    name = args.pop("served_model_name", args["model"])
    try:
        adapters = parse_adapters(args.pop("lora", []), name)
        options = Options(adapters=adapters, **args)
        with bind(port) as sock:
            gc.disable()  # importing torch takes seconds, and twice as long with the garbage collector on
            from llmbench.embedded.server import serve

            gc.freeze()
            gc.enable()
            serve(options, name, processors, sock)
    except StartupError as error:
        sys.exit(f"error: {' '.join(str(error).split())}")
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
