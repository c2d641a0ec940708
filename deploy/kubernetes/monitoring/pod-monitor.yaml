apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: trainvitals
spec:
  # Jobs run in their teams' namespaces.
  namespaceSelector: {any: true}
  selector:
    matchLabels: {trainvitals/scrape: "true"}
  podMetricsEndpoints:
    - port: vitals
      # Well under the 2 minutes for which a daemon holds a peak.
      interval: 15s
      relabelings:
        # The rules and the fleet dashboard look for this job.
        - {action: replace, targetLabel: job, replacement: trainvitals}
