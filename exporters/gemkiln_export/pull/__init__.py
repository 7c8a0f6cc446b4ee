"""From the hub to a bundle, holding one shard of the checkpoint at a time."""
