"""The Hugging Face hub: a repository's files, and finding a SOURCE there or on disk."""
