"""Has real programs log the calls of `conversation.json`, against a stub server on loopback.

python make.py litellm|litellm_spans|litellm_spans_v2|langfuse|openinference|phoenix

Run it in an environment of its own, with the packages that README.md names.
"""

import asyncio
import json
import os
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer
from importlib import import_module
from pathlib import Path

HERE = Path(__file__).parent
CONVERSATION = json.loads((HERE / "conversation.json").read_text())
MESSAGES, PARAMETERS = CONVERSATION["messages"], CONVERSATION["parameters"]
PROMPTS = [MESSAGES[:at] for at, each in enumerate(MESSAGES) if each["role"] == "assistant"]


class Stub(BaseHTTPRequestHandler):
    def do_POST(self):
        count = len(json.loads(self.rfile.read(int(self.headers["content-length"])))["messages"])
        usage = {"prompt_tokens": 500 * count, "completion_tokens": 50 * count, "total_tokens": 550 * count}
        reply = {
            "id": f"chatcmpl-{count}",
            "object": "chat.completion",
            "created": 0,
            "model": "small",
            "service_tier": "priority",
            "choices": [{"index": 0, "message": MESSAGES[count], "finish_reason": "stop"}],
            "usage": usage | {"prompt_tokens_details": {"cached_tokens": 16}},
        }
        self.send_response(200)
        self.send_header("content-type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())

    def log_message(self, *_):
        pass


def save(name, rows):
    (HERE / name).write_text(
        "".join(json.dumps(row, default=str, separators=(",", ":")) + "\n" for row in rows)
    )


def tracing():
    from opentelemetry import trace
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import SimpleSpanProcessor
    from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

    provider, exporter = TracerProvider(), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    trace.set_tracer_provider(provider)
    return provider, exporter


def save_otlp(name, exporter):
    from google.protobuf.json_format import MessageToDict
    from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans

    save(name, [MessageToDict(encode_spans(exporter.get_finished_spans()))])


def call_litellm(callback):
    import litellm

    async def calls():
        prices = {"input_cost_per_token": 1e-6, "output_cost_per_token": 1e-6, "litellm_provider": "openai"}
        litellm.register_model({"small": prices | {"mode": "chat"}})
        litellm.callbacks = [callback]
        for prompt in PROMPTS:
            await litellm.acompletion("openai/small", prompt, litellm_trace_id="task", **PARAMETERS)
            await asyncio.sleep(0.5)

    asyncio.run(calls())


def litellm():
    from litellm.integrations.custom_logger import CustomLogger

    class Logger(CustomLogger):
        async def async_log_success_event(self, kwargs, *_, **__):
            rows.append(kwargs["standard_logging_object"])

    rows = []
    call_litellm(Logger())
    save("litellm.jsonl", rows)


def litellm_spans():
    from litellm.integrations.opentelemetry import OpenTelemetry

    provider, exporter = tracing()
    call_litellm(OpenTelemetry(tracer_provider=provider))
    save_otlp("litellm_spans.jsonl", exporter)


def litellm_spans_v2():
    os.environ["OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"] = "span_only"
    from litellm.integrations.otel.logger import OpenTelemetryV2

    provider, exporter = tracing()
    call_litellm(OpenTelemetryV2(tracer_provider=provider))
    save_otlp("litellm_spans_v2.jsonl", exporter)


def call_openai(client):
    for prompt in PROMPTS:
        client.chat.completions.create(model="small", messages=prompt, **PARAMETERS)
        time.sleep(0.5)


def call_langchain(callback):
    from langchain_openai import ChatOpenAI

    options = {name: value for name, value in PARAMETERS.items() if name != "tools"}
    model = ChatOpenAI(model="small", service_tier="priority", **options).bind_tools(PARAMETERS["tools"])
    for prompt in PROMPTS:
        model.invoke(prompt, {"callbacks": [callback]})
        time.sleep(0.5)


def langfuse():
    from langfuse import Langfuse
    from langfuse.langchain import CallbackHandler
    from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

    exporter = InMemorySpanExporter()
    client = Langfuse(
        public_key="pk", secret_key="sk", base_url=os.environ["OPENAI_BASE_URL"], span_exporter=exporter
    )
    for name, calls in (
        ("langfuse_langchain.json", lambda: call_langchain(CallbackHandler())),
        ("langfuse_openai.json", lambda: call_openai(import_module("langfuse.openai").OpenAI())),
        # The import above has patched OpenAI's SDK, so each call is now logged twice.
        ("langfuse_both.json", lambda: call_langchain(CallbackHandler())),
    ):
        with client.start_as_current_observation(name="task"):
            calls()
        client.flush()
        rows = [as_observation(span) for span in exporter.get_finished_spans()]
        save(name, [{"trace": {"id": rows[0]["traceId"], "name": "task"}, "observations": rows}])
        exporter.clear()


def as_observation(span):
    """Langfuse's server is not on PyPI, so the SDK's values are put under the names that a download has."""
    exported = json.loads(span.to_json())
    own = {name.removeprefix("langfuse.observation."): each for name, each in span.attributes.items()}
    return {
        "id": exported["context"]["span_id"],
        "traceId": exported["context"]["trace_id"],
        "parentObservationId": exported["parent_id"],
        "type": own["type"].upper(),
        "startTime": exported["start_time"],
        "endTime": exported["end_time"],
        "model": own.get("model.name"),
        "modelParameters": json.loads(own.get("model.parameters", "{}")),
        "usageDetails": json.loads(own.get("usage_details", "{}")),
        "input": own.get("input"),
    }


def openinference():
    from openai import OpenAI
    from openinference.instrumentation.openai import OpenAIInstrumentor

    provider, exporter = tracing()
    OpenAIInstrumentor().instrument(tracer_provider=provider)
    with provider.get_tracer("task").start_as_current_span(
        "task", attributes={"openinference.span.kind": "AGENT"}
    ):
        call_openai(OpenAI())
    save_otlp("openinference.jsonl", exporter)
    return exporter


def phoenix():
    """Stores the spans in Phoenix's database, and exports them as `get_spans_dataframe` does."""
    from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
    from phoenix.db.engines import create_engine
    from phoenix.db.insertion.span import insert_span
    from phoenix.trace.dsl import SpanQuery
    from phoenix.trace.otel import decode_otlp_span
    from sqlalchemy.ext.asyncio import AsyncSession

    async def export():
        engine = create_engine("sqlite:///:memory:")
        await asyncio.sleep(3)  # it creates its tables in the background
        async with AsyncSession(engine) as session:
            for span in (span for scope in resource.scope_spans for span in scope.spans):
                await insert_span(session, decode_otlp_span(span), "default")
            frame = await session.run_sync(SpanQuery(), project_name="default")
        await engine.dispose()
        return frame

    (resource,) = encode_spans(openinference().get_finished_spans()).resource_spans
    frame = asyncio.run(export())
    frame.to_csv(HERE / "phoenix.csv")
    frame.to_parquet(HERE / "phoenix.parquet")
    frame.to_json(HERE / "phoenix.jsonl", orient="records", lines=True, date_format="iso", date_unit="us")


if __name__ == "__main__":
    server = HTTPServer(("127.0.0.1", 0), Stub)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    os.environ["OPENAI_BASE_URL"] = f"http://127.0.0.1:{server.server_port}/v1"
    os.environ |= {"OPENAI_API_KEY": "none", "LITELLM_LOCAL_MODEL_COST_MAP": "True"}
    globals()[sys.argv[1]]()
