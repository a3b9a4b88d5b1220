"""An import path of 0.2.0, kept for copies of its built-in domains. New code uses `sopeval.authoring`."""

from sopeval.core.values import Json, as_object, canonical, number, structure, to_text
from sopeval.core.values import normalize_name as key
from sopeval.core.values import values_equal as same

__all__ = ["Json", "as_object", "canonical", "key", "number", "same", "structure", "to_text"]
