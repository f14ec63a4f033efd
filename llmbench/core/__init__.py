"""What every other package builds on: plans, records, checks, folders and redaction."""
