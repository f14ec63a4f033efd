"""From a user's file to requests. Start at `pipeline`, which lists the formats."""
