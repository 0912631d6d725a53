global:
  scrape_interval: 3s
  evaluation_interval: 3s
  external_labels: {stallscope_runbook: "${STALLSCOPE_RUNBOOK_URL}"}

rule_files: [alerts.yaml]

alerting:
  alertmanagers:
    - static_configs: [{targets: ["alertmanager:9093"]}]

scrape_configs:
  - job_name: stallscope
    static_configs: [{targets: ["stallscope:9828"]}]
