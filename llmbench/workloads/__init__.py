"""Turns a workload config into a plan: readers, arrivals, prompt synthesis and the adapter mix."""
