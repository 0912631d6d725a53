apiVersion: v2
name: stallscope
description: Adds stallscope to each vLLM pod that has the label stallscope/watch=true, with its alerts and dashboards
type: application
version: 0.3.0
appVersion: 0.3.0
