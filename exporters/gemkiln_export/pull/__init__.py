"""From the hub to a bundle, holding only a few gigabytes of the checkpoint at a time."""
