"""What `compile` is made of: running a traced call again, and knowing when that is right."""
