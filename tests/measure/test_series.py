import pytest

from llmbench.core.records import Sample
from llmbench.measure.series import over_time
from tests.report.saved_runs import record, save_run


def test_series_hold_the_means_of_their_bins(tmp_path):
    records = [record(0, 250, 50, 6), record(0, 1500, 100, 6)]  # in flight for 0.5 s and for 2 s
    samples = [Sample(at_s, {"queued": 10 * at_s}) for at_s in (0, 0.5, 1, 1.5)]
    series = over_time(save_run(tmp_path, records, samples=samples), points=2)
    listed = {name: (times_s.tolist(), values.tolist()) for name, (times_s, values) in series.items()}
    assert listed["in_flight"] == ([0.5, 1.5], [1.5, 1])
    assert listed["output_throughput"][1] == pytest.approx([6, 6])
    assert listed["mean_ttft_ms"] == ([0.5], [875])
    assert listed["queued"] == ([0.25, 1.25], [2.5, 12.5])
