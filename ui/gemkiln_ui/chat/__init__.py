"""What the Chat tab does, apart from how it looks."""
