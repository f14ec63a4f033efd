from llmbench.results import open_result, runs_in


def find_runs(paths):
    return [run.folder for path in paths for run in runs_in(open_result(path))]


def regressions(comparison):
    return [each for each in comparison.comparisons if each.decision == "regression"]
