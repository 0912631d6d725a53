route:
  receiver: tickets
  group_by: [alertname, deployment, run]
  routes:
    - matchers: ['severity="critical"']
      receiver: pager
      group_wait: 1s  # the rules have already made one alert of each cause
      group_interval: 10s

receivers:
  # Add your own, such as: webhook_configs: [{url: "https://pager.example/hook"}]
  - name: pager
  - name: tickets
