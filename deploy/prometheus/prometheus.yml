global:
  # Well under the 2 minutes for which a daemon holds a peak, and a finished run's series.
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - rules.yml

scrape_configs:
  # The rules and the fleet dashboard look for this name.
  - job_name: trainvitals
    # Files are read again when they change, so a batch job can add its daemon and take it away.
    file_sd_configs:
      - files: [targets/daemons*.yml]

alerting:
  alertmanagers:
    - file_sd_configs:
        - files: [targets/alertmanagers.yml]
