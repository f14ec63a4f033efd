"""Sends a plan and times the replies. To follow a request, read these modules in order.

`coordinator`  starts the workers, and gives each a shard: its part of the plan.
`driver`       runs one shard in one process. A shard has one lane for each tenant.
`pacing`       decides when each request of a lane is sent, within the concurrency cap that `slots` keeps.
`courier`      has `http` write the request and keep the reply's bytes and arrival times on a `tape`.
`batch_reader` reads the middles of streams. Under a heavy load it times a `stream_sample`, and skims the rest.
`recording`    decodes the finished reply into a record.
"""

from llmbench.load.tls import certificates_loaded_on_use

with certificates_loaded_on_use():
    import aiohttp  # noqa: F401 - it makes two TLS contexts, which would take half of the time of its import
