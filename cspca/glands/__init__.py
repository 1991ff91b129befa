"""The gland and zone finder, and how its shipped weights are made."""
