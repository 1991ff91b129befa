"""Compare the refinement head's two recipes with moving the threshold, on the same frozen backbones.

python -m benchmarks.refinement WORK [--development]

Everything is measured on synthetic phantoms. What WORK already holds is not trained again.
"""

# The protocol, fixed before any recipe was tuned. Training uses the built-in cohort and the demo settings.
SEEDS = (1, 2, 3, 4, 5)
"""Each trains a backbone, and then every head on it."""
SENSITIVITY = 0.94
"""Specificity and lesion sensitivity are read where each model flags this share of the cancers."""
DEVELOPMENT = {"a": (300, 7001), "b": (150, 7002)}
"""The number of phantoms and their seed, by site. These choose between ideas, and never train a head."""
TEST = {"a": (300, 9101), "b": (300, 9102)}
"""Measured once, when the recipe is final."""
