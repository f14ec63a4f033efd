"""`llmbench record`: a pass-through proxy that writes live traffic as a trace."""
