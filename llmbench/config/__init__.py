"""Schemas and validation. Everything downstream sees plain dataclasses."""
