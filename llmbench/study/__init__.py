"""What to measure next, and when to stop. Nothing here sends a request, so tests drive it by simulation."""
