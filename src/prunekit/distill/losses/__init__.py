"""The distillation losses, one file each. Users import them from `prunekit.losses`."""
