"""What one run measured: its metrics, its checks and its summary, all computed from its saved records."""
