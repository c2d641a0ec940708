# scope="job" leaves out the partial figures of daemons that forward to a root.
groups:
  # The daemon sees every step and Prometheus does not, so these pass on the daemon's verdicts.
  # Each fires for 5 minutes from when the incident was raised, even if the job has ended, and then for as
  # long as it is open. Leave this group out if the daemons post to Alertmanager themselves.
  - name: trainvitals-incidents
    rules:
      - alert: TrainvitalsGradientSpike
        expr: >-
          time() - max_over_time(trainvitals_incident_timestamp_seconds{scope="job", kind="grad_spike"}[5m]) < 300
          or trainvitals_incidents_open{scope="job", kind="grad_spike"} > 0
        annotations:
          summary: "{{ $labels.run }}: {{ $labels.severity }} gradient spike"
          description: The run's alerts table has the step, the layer and the rank.
          runbook_url: "docs/runbook.md#grad_spike"
      - alert: TrainvitalsIncident
        expr: >-
          time() - max_over_time(trainvitals_incident_timestamp_seconds{scope="job", kind!="grad_spike"}[5m]) < 300
          or trainvitals_incidents_open{scope="job", kind!="grad_spike"} > 0
        annotations:
          summary: "{{ $labels.run }}: {{ $labels.severity }} {{ $labels.kind }}"
          description: The run's alerts table has the step, the layer and the rank.
          runbook_url: "docs/runbook.md#{{ $labels.kind }}"

  - name: trainvitals-pipeline
    rules:
      - alert: TrainvitalsDaemonDown
        expr: up{job="trainvitals"} == 0
        # Longer than a restart.
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: "The daemon at {{ $labels.instance }} does not answer, so its runs are not watched"
          runbook_url: "docs/deploy.md#daemon-down"
      - alert: TrainvitalsFramesDropped
        # A root's count of lost frames includes its nodes'.
        expr: >-
          increase(trainvitals_frames_lost_total{scope="job"}[5m]) > 0
          or increase(trainvitals_frames_rejected_total[5m]) > 0
        labels:
          severity: warning
        annotations:
          summary: "The daemon at {{ $labels.instance }} drops frames: {{ or $labels.reason $labels.run }}"
          runbook_url: "docs/deploy.md#frames-dropped"
      - alert: TrainvitalsArchiveFailing
        expr: increase(trainvitals_archive_errors_total[5m]) > 0
        labels:
          severity: warning
        annotations:
          summary: "The daemon at {{ $labels.instance }} cannot write its archive"
          runbook_url: "docs/deploy.md#archive-failing"
      - alert: TrainvitalsRootUnreachable
        expr: trainvitals_upstream_connected == 0
        # The backlog bridges a root's restart.
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: "The daemon at {{ $labels.instance }} cannot reach its root, which alone raises incidents"
          runbook_url: "docs/deploy.md#root-unreachable"
      - alert: TrainvitalsBacklogOverflowing
        expr: increase(trainvitals_backlog_dropped_total[5m]) > 0
        labels:
          severity: warning
        annotations:
          summary: "The daemon at {{ $labels.instance }} drops steps from its full backlog"
          runbook_url: "docs/deploy.md#root-unreachable"
      - alert: TrainvitalsNotificationsFailing
        expr: increase(trainvitals_notifications_total{outcome!="delivered"}[15m]) > 0
        labels:
          severity: warning
        annotations:
          summary: "The daemon at {{ $labels.instance }} cannot deliver to its {{ $labels.receiver }}"
          runbook_url: "docs/deploy.md#notifications-failing"
