"""Declarative workload replay for LLM servers."""
