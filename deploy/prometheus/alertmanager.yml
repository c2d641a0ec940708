route:
  receiver: chat
  # One message for all that is wrong with a run.
  group_by: [run]
  # Under the 40 s for which a daemon that posts here keeps a short incident firing.
  group_wait: 10s
  group_interval: 1m
  repeat_interval: 4h
  routes:
    - matchers: ['severity="critical"']
      receiver: pager

inhibit_rules:
  # An incident that escalates has been a warning too.
  - source_matchers: ['severity="critical"', 'kind=~".+"']
    target_matchers: ['severity="warning"']
    equal: [run, kind]

# Put your own here, such as pagerduty_configs and slack_configs.
receivers:
  - name: pager
    webhook_configs:
      - url: http://127.0.0.1:5001/pager
  - name: chat
    webhook_configs:
      - url: http://127.0.0.1:5001/chat
