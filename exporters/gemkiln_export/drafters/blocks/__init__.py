"""DFlash and DSpark, the drafters that guess a block of tokens in one pass."""
