# Grafana reads this from its provisioning/dashboards folder, and fills in the variable from its environment.
apiVersion: 1
providers:
  - name: trainvitals
    type: file
    folder: trainvitals
    # An edit would be lost at the next upgrade. Save a copy instead.
    allowUiUpdates: false
    options:
      path: $DASHBOARDS_DIR
