"""Everything about weights on disk."""

from cspca.weights.ensemble import Ensemble, open_model
from cspca.weights.file import BackboneWithin, Weights, architecture
from cspca.weights.model import TrainedModel

__all__ = ["BackboneWithin", "Ensemble", "TrainedModel", "Weights", "architecture", "open_model"]
