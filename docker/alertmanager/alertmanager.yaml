route:
  receiver: tickets
  group_by: [alertname, deployment, run]
  routes:
    - matchers: ['severity="critical"']
      receiver: pager
      group_wait: 1s  # the rules already give one alert for each outage
      group_interval: 10s

receivers:
  # Add your own, such as: webhook_configs: [{url: "https://pager.example/hook"}]
  - name: pager
  - name: tickets
