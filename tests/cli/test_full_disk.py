import resource
import signal

import pytest

from tests.commands import attached, finish, llmbench, start


def limit_file_size():
    """A write past the limit then fails as one on a full disk does, but with EFBIG in place of ENOSPC."""
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))


@pytest.mark.slow
def test_a_disk_that_fills_names_the_file_the_cause_and_what_was_saved(serve, tmp_path):
    load = ["workload=poisson", "workload.concurrency=4", "workload.num_prompts=300", "workload.output_len=2"]
    result = finish(start(*attached(serve()), *load, folder=tmp_path, preexec_fn=limit_file_size), tmp_path)
    assert result.status == 2
    assert f"{tmp_path}/requests.jsonl could not be written (File too large)" in result.err
    assert result.json("provenance.json")["state"] == "aborted"
    assert llmbench("report", tmp_path).status == 0
    assert f"The first {result.summary['completed']} requests are saved" in result.err
    assert 0 < result.summary["completed"] < 300
