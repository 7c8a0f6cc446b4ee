"""Gemma 4's assistant, the multi-token-prediction (MTP) drafter."""
