"""The tasks that the scheduler runs: a reply by canvases or rounds, `read` and `fill`."""
