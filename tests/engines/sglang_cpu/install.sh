#!/bin/bash
# Installs real SGLang 1.0.1 for an x86 CPU into DIR, and writes its launcher DIR/bin/sglang. It is for running the
# conformance tests on request (see docs/engines.md), and stays out of CI. No file of SGLang's is changed.
#
#   tests/engines/sglang_cpu/install.sh DIR
#
# It needs Python 3.11, g++ (for n-gram speculation), and uv or pip. TORCH names the CPU build of torch 2.13.0, as a
# requirement or a wheel.
set -euo pipefail
DIR=$(realpath -m "$1")
python3.11 -m venv "$DIR/venv"
install() {
    if command -v uv >/dev/null; then uv pip install -q -p "$DIR/venv" "$@"; else "$DIR/venv/bin/pip" install -q "$@"; fi
}
install "${TORCH:-torch==2.13.0+cpu}" \
    aiohttp==3.14.5 anthropic==2.25.0 apache-tvm-ffi==0.1.11 blake3==1.0.12 distro==1.9.0 einops==0.8.2 \
    fastapi==0.170.4 gguf==0.19.0 grpcio==1.86.1 interegular==0.3.3 ipython==9.19.1 llguidance==1.9.1 \
    meteorjson==3.13.0 msgspec==0.23.0 ninja==1.13.2 numpy==2.4.6 openai==2.8.0 openai-harmony==0.0.4 \
    packaging==26.4 partial-json-parser==0.2.1.1.post7 pillow==13.0.0 prometheus-client==0.27.0 protobuf==7.37.1 \
    psutil==7.2.2 pybase64==1.6.0 pydantic==2.14.4 python-dateutil==4.0.0 python-multipart==0.0.37 pyzmq==27.3.0 \
    regex==2026.12.32 requests==2.34.2 scipy==1.17.1 sentencepiece==0.2.3 setproctitle==1.3.8 tiktoken==0.14.0 \
    tokenizers==0.23.2 tqdm==4.70.2 transformers==5.19.0 uvicorn==0.58.0 uvloop==0.24.0 xxhash==4.1.0 \
    zstandard==0.26.0 compressed-tensors==0.18.0 xgrammar==0.2.9 triton==3.9.0 nvidia-ml-py==13.620.70 \
    jsonschema==4.26.0 easydict==1.15 watchfiles==1.3.0 mistral-common==1.9.1 soundfile==0.14.0 datasets==5.2.0 \
    orjson==3.13.0 websockets==17.4 grpcio-health-checking==1.86.0 grpcio-reflection==1.86.0
install --no-deps sglang==1.0.1 torchvision==0.28.0

SITE=$DIR/venv/lib/python3.11/site-packages
echo 'import sgl_cpu_shim' >"$SITE/sgl_cpu_shim.pth"
cp "$(dirname "$0")/sgl_cpu_shim.py" "$SITE"

mkdir -p "$DIR/bin"
cat >"$DIR/bin/sglang" <<'LAUNCHER'
#!/bin/bash
DIR=$(dirname "$(dirname "$(realpath "$0")")")
export PATH=$DIR/venv/bin:$PATH SGLANG_USE_CPU_ENGINE=1 OMP_NUM_THREADS=1 TORCHDYNAMO_DISABLE=1
export SGLANG_HOST_IP=127.0.0.1 GLOO_SOCKET_IFNAME=lo HF_HUB_DISABLE_TELEMETRY=1 DO_NOT_TRACK=1
# llmbench sets this when it launches SGLang. Without it, torch's rendezvous listens on every interface.
export SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE=${SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE:-file://$(mktemp -d)/store}
# Only Llama's modules are imported, which shortens the start.
export SGLANG_DISABLED_MODEL_ARCHS=$(ls "$DIR"/venv/lib/python3.11/site-packages/sglang/srt/models |
    sed -n 's/\.py$//p' | grep -v '^llama\(_embedding\|_eagle\)\?$' | paste -sd,)
exec "$DIR/venv/bin/sglang" "$1" --attention-backend torch_native --lora-backend torch_native \
    --max-total-tokens 8192 --sleep-on-idle "${@:2}"
LAUNCHER
chmod +x "$DIR/bin/sglang"
