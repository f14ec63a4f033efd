"""Collects the spans of a real vLLM or SGLang while it answers three requests.

python collect.py FILE SERVER_URL COLLECTOR_PORT

Start the server with OTEL_EXPORTER_OTLP_TRACES_PROTOCOL=http/protobuf and
--otlp-traces-endpoint http://127.0.0.1:COLLECTOR_PORT/v1/traces. SGLang also needs --enable-trace.
"""

import json
import re
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import requests
from google.protobuf.json_format import MessageToDict
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

exports = []


class Collector(BaseHTTPRequestHandler):
    def do_POST(self):
        export = ExportTraceServiceRequest.FromString(self.rfile.read(int(self.headers["content-length"])))
        for each in export.resource_spans:
            each.ClearField("resource")  # it describes the machine
        exports.append(MessageToDict(export))
        self.send_response(200)
        self.end_headers()

    def log_message(self, *_):
        pass


if __name__ == "__main__":
    path, url, port = sys.argv[1:]
    threading.Thread(
        target=HTTPServer(("127.0.0.1", int(port)), Collector).serve_forever, daemon=True
    ).start()
    time.sleep(15)  # the spans of the server's start may still be on their way
    exports.clear()
    model = requests.get(f"{url}/v1/models").json()["data"][0]["id"]
    for size in (1, 2, 3):
        body = {
            "prompt": [100 * size] * 10 * size,
            "max_tokens": 1 + size,
            "ignore_eos": True,
            "temperature": 0.5,
        }
        requests.post(f"{url}/v1/completions", json=body | {"model": model}).raise_for_status()
    time.sleep(15)
    text = "".join(json.dumps(each, separators=(",", ":")) + "\n" for each in exports)
    for host in set(
        re.findall(r'"host_id","value":\{"stringValue":"(\w+)"', text)
    ):  # SGLang's id of the machine
        text = text.replace(host, "host").replace(host[:8], "host")
    Path(path).write_text(text)
