# For a Grafana that has no Prometheus data source yet. It fills in the variable from its environment.
apiVersion: 1
datasources:
  - name: Prometheus (trainvitals)
    uid: trainvitals-prometheus
    type: prometheus
    # Grafana's server makes the requests, so browsers need not reach Prometheus.
    access: proxy
    url: $PROMETHEUS_URL
    jsonData:
      # Prometheus's scrape_interval, from which Grafana works out the windows of rates.
      timeInterval: 15s
