"""What happened, as a run folder stores it. Times ending in `_s` count from the run's origin."""

from typing import Any, Literal

from msgspec import Struct

from llmbench.core.checks import Check
from llmbench.core.prediction import Prediction

Status = Literal["ok", "error", "timeout", "empty", "cancelled", "gave_up"]
"""`gave_up` means that a simulated user stopped waiting, as planned, and is not a failure. `cancelled` means
that the run stopped the request or never sent it, and is a failure."""
KNOWN_FINISH_REASONS = ("stop", "length", "tool_calls", "content_filter")
Metrics = dict[str, Any]
State = Literal["running", "finished", "killed", "aborted"]
"""How a run or a study ended. A signal makes it `killed`, and a lost server or worker `aborted`. It stays `running`
if its process died before it could save its end."""
Outcome = Literal["ok", "failed", "interrupted"]
"""The one status of a result, which the terminal, the exit status, the API and MLflow all show."""


class Acceptance(Struct, gc=False):
    """Speculation counts. A draft is one verification step that had drafted tokens."""

    draft_tokens: int | None = None
    accepted_tokens: int | None = None
    """The token that the target adds after a draft is not among them."""
    drafts: int | None = None
    accepted_per_position: list[int] | None = None


class ToolCall(Struct, gc=False):
    name: str
    arguments: str
    """As the model wrote them, which is usually JSON."""


class Position(Struct, array_like=True):
    """One token of an answer, and the probability of each of the likeliest tokens in its place."""

    token: str
    top: dict[str, float]
    """Empty where the server gave none, as llama.cpp does for a drafted token."""


class Record(Struct, gc=False):
    """One measured request. A value that is not known is None, never 0."""

    id: str
    status: Status
    error: str | None = None
    http_status: int | None = None
    conversation: str | None = None
    turn: int = 0
    category: str | None = None
    adapter: str | None = None
    endpoint: str | None = None
    """None in a run saved before records named it. The config's `workload.endpoint` then applies."""
    streamed: bool = True
    """False when the reply was asked for whole, as embeddings always are. Only `e2el_ms` is then known."""
    tenant: str | None = None
    stage: int | None = None
    """The index in `Provenance.stages` of the stage in which it was scheduled."""
    replica: int | str | None = None
    """The server that it went to: its index in `engine.url`, or the name that a router gave it."""
    round: int | None = None
    """The round of a paired comparison."""
    timed: bool = False
    """The plan gave the request a time, so the server's speed did not decide when it was due."""
    worker: int = 0
    scheduled_s: float | None = None
    ready_s: float | None = None
    """When the concurrency cap and the earlier turn let it go."""
    started_s: float | None = None
    """When the client took it up. Connections are opened ahead, so it is usually equal to `sent_s`."""
    sent_s: float | None = None
    """The start of the request's write. The `_ms` fields count from here."""
    ended_s: float | None = None
    """When the reply ended or failed."""
    resends: int = 0
    """How often it was written again because the server had closed an idle connection before reading it."""
    request_bytes: int | None = None
    upload_ms: float | None = None
    """When the request's last byte left this host. It is measured for large requests only."""
    ttft_ms: float | None = None
    first_answer_ms: float | None = None
    """The first output that is not reasoning. None unless `chunks_timed`."""
    e2el_ms: float | None = None
    recorded_ttft_ms: float | None = None
    """What the original request saw, when a recording is replayed."""
    recorded_e2el_ms: float | None = None
    recorded_prompt_tokens: int | None = None
    recorded_output_tokens: int | None = None
    inputs: int | None = None
    """How many texts it had embedded, or how many documents it had ranked."""
    images: int = 0
    """How many images its prompt held."""
    prompt_tokens: int | None = None
    output_tokens: int | None = None
    """Reasoning tokens are included, whichever way the server counts them."""
    first_chunk_tokens: int | None = None
    """The tokens in the first output event: the server's count if it gave one, and otherwise an estimate."""
    token_source: Literal["usage", "tokenizer", "chunks"] | None = None
    cached_tokens: int | None = None
    cache_write_tokens: int | None = None
    hidden_reasoning_tokens: int | None = None
    """Reasoning that the usage counts, and that the stream never showed or only summarised."""
    has_unshown_tokens: bool = False
    """Some of its tokens were generated before the stream began, and nothing tells how many."""
    asked_prompt_tokens: int | None = None
    asked_output_tokens: int | None = None
    """Set when the plan or the sampling wanted exactly this many."""
    least_prompt_tokens: int | None = None
    """An estimate that errs low, from the words sent. A server that counts fewer has cut the prompt."""
    max_tokens: int | None = None
    """The most output tokens that the request allowed. None if it set no limit."""
    finish_reason: str | None = None
    """In OpenAI's words (`stop`, `length`, `tool_calls`, `content_filter`), or else in the server's own."""
    reasoned: bool | None = None
    """Whether the reply showed or counted reasoning. A reply that did may have had no tokens left for an answer."""
    tool_calls: int = 0
    """How many tools the answer called."""
    valid: bool | None = None
    """Whether the answer fits the request's JSON schema or tools. None when there was nothing to check."""
    invalid_reason: str | None = None
    retry_after_s: float | None = None
    """How long the server asked the client to wait, usually with HTTP 429."""
    acceptance: Acceptance | None = None
    merged_chunks: int = 0
    """Chunks that were read together with a later one, and so carry its time."""
    late_chunks: list[int] | None = None
    """The indexes in `chunk_ms` of chunks that shared a read because the client was late. The gap before each is
    unknown. None in a run saved before this was kept, where every shared read counts as late."""
    chunks_timed: bool = True
    """Whether the reply is in the sample that gives ITL. Only a heavy load leaves replies out of it."""
    sample_weight: int = 1
    """How many replies this one stands for in that sample."""
    untimed_chunks: int = 0
    """How many chunks followed those in `chunk_ms`, which holds only the first few unless `chunks_timed`."""
    last_untimed_chunk_ms: float | None = None
    """The time of the read that brought the last of them."""
    prompt: str | None = None
    """The turn's own text. None for a synthetic prompt."""
    prompt_digest: str | None = None
    """A hash of the whole prompt as it was sent, by which the answers of two runs are matched."""
    text: str | None = None
    calls: list[ToolCall] | None = None
    reference: str | None = None
    """The answer that the data set expects."""
    score: float | None = None
    positions: list[Position] | None = None
    """Kept only for the questions that a paired sweep asks between its blocks."""
    vectors: list[bytes] | None = None
    """Evenly spaced components of the first and the last embedding, as little-endian float16."""
    ranking: list[int] | None = None
    """The indices of the best documents, the best first."""
    chunk_ms: list[float] = []

    @property
    def answer(self) -> str:
        """The text, followed by each tool call as `name(arguments)`."""
        calls = (f"{call.name}({call.arguments})" for call in self.calls or ())
        return "\n".join(filter(None, [self.text, *calls]))


class PreflightFinding(Struct, frozen=True):
    """What the preflight saw of one setting."""

    setting: str
    outcome: Literal["applied", "rejected", "ignored", "not_shown", "left_out"]
    detail: str = ""


class Sample(Struct):
    """The server's and the GPU's state at one moment.

    Gauges: `running`, `queued`, `kv_cache_usage` (0 to 1), `gpu_utilization` (0 to 1), `gpu_memory_gib`,
    `gpu_power_w`. Running totals: `prefix_cache_hits`, `prefix_cache_queries`, `preemptions`,
    `gpu_energy_j`. Any of them may be absent.
    """

    at_s: float
    values: dict[str, float]


class WorkerStats(Struct):
    """How one load-generating process fared."""

    host: str
    clock: Literal["kernel", "process"]
    """Whether the kernel or the process gave the received bytes their times."""
    cpu_s: float
    wall_s: float
    p99_loop_delay_ms: float
    max_loop_delay_ms: float
    stopped: str | None = None
    """Why the worker ended before it had sent all its requests."""
    clock_offset_s: float = 0.0
    clock_uncertainty_s: float = 0.0
    host_cores: int | None = None
    """The cores that this process may run on."""
    host_cpu_share: float | None = None
    """How busy those cores were during the run, from 0 to 1, counting every process."""
    cpu_wait_s: float | None = None
    """How long this process was ready to run while other processes held the cores."""


class Stage(Struct, frozen=True):
    """One step, ramp or spike of a load that changes. It sets either a rate or a concurrency."""

    name: str
    start_s: float
    end_s: float
    rate: float | None = None
    to_rate: float | None = None
    concurrency: int | None = None
    to_concurrency: int | None = None


class Block(Struct):
    """One variant's part of one round of a paired comparison."""

    round: int
    started_s: float
    """Its origin on the run's timeline."""
    load_s: float
    """All the time that it took, including the requests that were sent but not measured."""
    span_s: float
    """The time that its measured requests are divided by to give a throughput."""
    window_s: float | None = None
    """In an open loop, the time in which its measured requests were scheduled."""
    lead_in_s: float = 0.0
    launch: int = 0
    salted: bool = False
    """Its prompts were made unique, because the server's cache could not be cleared."""


class Imported(Struct):
    """The tool that measured an imported run, and that tool's own figures under llmbench's names."""

    tool: str
    version: str | None
    figures: dict[str, int | float]


class Provenance(Struct):
    """All that is known of a run besides its config and records. Written at the start, and again at the end."""

    started_unix_s: float
    command: list[str]
    """The arguments after `llmbench` that run this one job."""
    versions: dict[str, str]
    hardware: dict[str, Any]
    engine: dict[str, Any]
    """`name`, `model`, `version`, `url`, `max_model_len`, `adapters`, `launch_command` and the like."""
    data: dict[str, Any]
    """The plan's `Source`."""
    plan_hash: str
    planned_requests: int | None
    """None when a duration, not the plan's end, stops the run."""
    open_loop: bool
    synthetic: bool
    prefix_sharing: bool = False
    """Whether the plan's prompts share prefixes on purpose."""
    shared_text_share: float | None = None
    """How much of the opening prompts' real text they share. None without real text."""
    logit_bias: dict[str, Any] | None = None
    """Its `size` and `digest`."""
    preflight: list[PreflightFinding] = []
    checks: list[Check] = []
    """Warnings that were raised outside the analysis."""
    state: State = "running"
    stop_reason: str | None = None
    workers: list[WorkerStats] = []
    counter_acceptance: Acceptance | None = None
    """The difference of the server's counters over the measured requests."""
    stages: list[Stage] = []
    replicas: list[str] = []
    """The servers' URLs, when the load was spread over several."""
    blocks: list[Block] = []
    launches: int = 1
    """How many launches of the engine the records come from."""
    forces_length: bool = True
    """Whether the requests could make the server go on to an exact output length."""
    prompt_salt: int | None = None
    """The salt with which synthetic prompts and images were drawn afresh. None if they are the plan's own."""
    is_text_marked: bool = False
    """Real text was sent behind a mark of six digits, so that no cache knew it."""
    has_private_text: bool = False
    """Its prompts came from a recording or a private file, so its text is not uploaded unless the user asks."""
    prediction: Prediction | None = None
    """Set if the records come from `engine=predicted`."""
    judged_s: tuple[float, float] | None = None
    """In a search's probe, the scheduled times of the requests that count. The others filled or drained the server."""
    budget_s: float | None = None
    """In a paired sweep with a deadline, the load of all its variants that fits before it."""
    imported: Imported | None = None
