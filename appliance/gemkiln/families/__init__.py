"""What each model family's chat format spells: markers, call syntax, template fixes."""
