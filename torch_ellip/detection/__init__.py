"""Detectors of a target in clutter whose scatter was fitted, with p-values that allow for that."""

from .detectors import Detection, amf, anmf, rx

__all__ = ["Detection", "amf", "anmf", "rx"]
