apiVersion: 1
providers:
  - {name: stallscope, type: file, options: {path: /etc/grafana/dashboards}}
