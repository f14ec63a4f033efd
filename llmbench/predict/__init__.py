"""Predicts a server from what a client saw of it. To follow a prediction, read these modules in order.

`model`      says what a step costs, and by which rules the scheduler fills it.
`server`     simulates that model.
`probes`     chooses the loads that `llmbench profile` sends, and `loads` holds what they or a recording showed.
`fit`        finds the costs and the rules that explain those loads.
`selftest`   tests the fit on other loads, and makes the `profile`.
`traffic`    sends a plan to simulated replicas, and gives records like those of a real run.
`forecast`   adds the uncertainty, and notices where the plan leaves the profile's range.
"""
