"""The dashboards, their source, and what Grafana needs to load them."""
