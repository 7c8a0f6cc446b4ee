"""From generated token ids to thinking and text."""
