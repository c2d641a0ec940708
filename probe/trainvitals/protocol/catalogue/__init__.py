"""Every signal, column and Prometheus metric, declared once. Exporters and docs derive from it."""

from trainvitals.protocol.catalogue.metrics import METRICS, PEAK_WINDOW_SECONDS
from trainvitals.protocol.catalogue.signals import DEFAULT_SIGNALS, SIGNALS
from trainvitals.protocol.catalogue.tables import ROW_KEYS, TABLES

__all__ = ["DEFAULT_SIGNALS", "METRICS", "PEAK_WINDOW_SECONDS", "ROW_KEYS", "SIGNALS", "TABLES"]
