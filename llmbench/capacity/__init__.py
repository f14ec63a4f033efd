"""The capacity search: which probe to send next, what the probes show, and what that capacity costs."""
