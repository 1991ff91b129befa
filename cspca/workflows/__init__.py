"""What the bundles' configs name in `_target_`."""
