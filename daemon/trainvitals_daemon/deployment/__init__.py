"""The dashboards and deploy files that ship with the package, and how they get to their places."""
