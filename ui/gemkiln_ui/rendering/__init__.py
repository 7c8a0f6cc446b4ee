"""Everything that becomes HTML. Templates escape all that is not marked as ours."""
