"""Sends a plan and times the replies. To follow a request, read these modules in order.

`coordinator`  starts the workers, and gives each a shard: its part of the plan.
`driver`       runs one shard in one process. A shard has one lane for each tenant.
`pacing`       decides when each request of a lane is sent, within the concurrency cap that `slots` keeps.
`courier`      has `http` write the request and keep the reply's bytes and arrival times on a `tape`.
`recording`    decodes the finished reply into a record.
"""
