stowage_add_parts(ALWAYS)
