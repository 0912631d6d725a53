# promtool test rules dashboards/alerts_test.yaml
rule_files: [alerts.yaml]
evaluation_interval: 1m

tests:
  - name: a skew on two nodes, which then hangs and crashes, pages once and resolves with the restart
    interval: 1m
    input_series:
      - series: stallscope_incident_info{instance="a:9828",deployment="m",run="r",incident="1",verdict="step_skew",confidence="proved",culprits="rank9",known_bug="eagle-dp-dummy-run"}
        values: 1x5 stale
      - series: stallscope_incident_info{instance="b:9828",deployment="m",run="r",incident="2",verdict="step_skew",confidence="proved",culprits="rank9",known_bug="eagle-dp-dummy-run"}
        values: _ 1 1 stale
      - {series: 'stallscope_status{instance="a:9828",deployment="m",status="hung"}', values: 1 1 1 0x5}
      - {series: 'stallscope_status{instance="a:9828",deployment="m",status="crashed"}', values: 0 0 0 1 1 1 0x2}
    alert_rule_test:
      - eval_time: 4m
        alertname: StallscopeSkew
        exp_alerts:
          - exp_labels: {severity: critical, deployment: m, run: r}
            exp_annotations:
              summary: "m: step_skew (proved), culprit rank9, known bug eagle-dp-dummy-run"
              description: The ranks are out of step. They hang, or give wrong outputs. Restart the deployment.
              incident_url: http://a:9828/?incident=1
              runbook_url: docs/runbook.md#stallscopeskew
    promql_expr_test:
      - expr: count_over_time(ALERTS[10m])
        eval_time: 8m
        exp_samples:
          - {labels: '{alertname="StallscopeSkew",alertstate="firing",severity="critical",deployment="m",run="r"}', value: 6}

  - name: a suspicion pages only once it is hung, and not again when vLLM's timeout ends a rank
    interval: 1m
    input_series:
      - series: stallscope_incident_info{instance="a:9828",page="https://a",deployment="m",run="r",incident="1",verdict="rank_stalled",confidence="suspected"}
        values: 1x3 stale
      - series: stallscope_incident_info{instance="a:9828",page="https://a",deployment="m",run="r",incident="1",verdict="rank_failed",confidence="proved",culprits="rank0"}
        values: _ _ _ _ 1x3
      - {series: 'stallscope_status{instance="a:9828",deployment="m",status="hung"}', values: 0 0 1 1 0x3}
    alert_rule_test:
      - {eval_time: 1m, alertname: StallscopeHang}
      - eval_time: 2m
        alertname: StallscopeHang
        exp_alerts:
          - exp_labels: {severity: critical, deployment: m, run: r}
            exp_annotations:
              summary: "m: rank_stalled (suspected), culprit not settled"
              description: The deployment has stopped serving, though vLLM's /health may say 200.
              incident_url: https://a/?incident=1
              runbook_url: docs/runbook.md#stallscopehang
    promql_expr_test:
      - expr: count by (alertname) (count_over_time(ALERTS[10m]))
        eval_time: 7m
        exp_samples: [{labels: '{alertname="StallscopeHang"}', value: 1}]

  - name: a stalled request warns, and a stalled API server that is hung only pages
    interval: 1m
    input_series:
      - series: stallscope_incident_info{instance="a:9828",deployment="m",run="r",incident="1",verdict="request_stalled",confidence="suspected"}
        values: 1x8
      - series: stallscope_incident_info{instance="a:9828",deployment="n",run="s",incident="2",verdict="frontend_stalled",confidence="suspected"}
        values: 1x8
      - {series: 'stallscope_status{instance="a:9828",deployment="n",status="hung"}', values: 0 1x7}
    promql_expr_test:
      - expr: count by (alertname, deployment) (ALERTS{alertstate="firing"})
        eval_time: 7m
        exp_samples:
          - {labels: '{alertname="StallscopeSomeRequestsStall",deployment="m"}', value: 1}
          - {labels: '{alertname="StallscopeHang",deployment="n"}', value: 1}

  - name: a failed rank pages at once
    interval: 1m
    input_series:
      - series: stallscope_incident_info{instance="a:9828",deployment="m",run="r",incident="1",verdict="rank_failed",confidence="proved",culprits="rank3"}
        values: 1x2
      - {series: 'stallscope_status{instance="a:9828",deployment="m",status="crashed"}', values: 1x2}
    alert_rule_test:
      - {eval_time: 0m, alertname: StallscopeHang}
      - eval_time: 0m
        alertname: StallscopeRankFailed
        exp_alerts:
          - exp_labels: {severity: critical, deployment: m, run: r}
            exp_annotations:
              summary: "m: rank_failed (proved), culprit rank3"
              description: A worker or an engine core died or raised. The errors of the other ranks follow from it.
              incident_url: http://a:9828/?incident=1
              runbook_url: docs/runbook.md#stallscoperankfailed

  - name: the rest never page, and warn only when they last
    interval: 1m
    input_series:
      - series: stallscope_incident_info{instance="a:9828",deployment="m",run="r",incident="1",verdict="straggler",confidence="suspected",culprits="rank1"}
        values: 1x12
      - {series: 'stallscope_status{instance="b:9828",status="unknown"}', values: 1x12}
      - {series: 'stallscope_status{instance="a:9828",deployment="m",status="unknown"}', values: 0x12}
      - {series: 'stallscope_patch{deployment="m",id="medusa-tp",state="off"}', values: 1x12}
      - {series: 'stallscope_patch{deployment="n",id="medusa-tp",state="applied"}', values: 1x12}
      - {series: 'up{job="stallscope",instance="c:9828"}', values: 0x12}
      - {series: 'up{job="pods",instance="d:9828"}', values: 1 0x11}
      - {series: 'stallscope_build_info{job="pods",instance="d:9828"}', values: 1 stale}
      - {series: 'up{job="pods",instance="someone-else:80"}', values: 0x12}
    promql_expr_test:
      - {expr: 'ALERTS{alertstate="firing"}', eval_time: 1m}
      - expr: count by (alertname, severity, instance) (ALERTS{alertstate="firing"})
        eval_time: 11m
        exp_samples:
          - {labels: '{alertname="StallscopeStraggler",severity="warning"}', value: 1}
          - {labels: '{alertname="StallscopeProbeMissing",severity="warning",instance="b:9828"}', value: 1}
          - {labels: '{alertname="StallscopeKnownBugUnpatched",severity="warning"}', value: 1}
          - {labels: '{alertname="StallscopeSidecarDown",severity="warning",instance="c:9828"}', value: 1}
          - {labels: '{alertname="StallscopeSidecarDown",severity="warning",instance="d:9828"}', value: 1}

  - name: a hang over two pods pages once, and names the culprit's
    interval: 1m
    input_series:
      - series: stallscope_incident_info{namespace="ml",pod="p0",instance="a:9828",deployment="m",run="r",incident="1",verdict="step_skew",confidence="proved",culprits="rank9"}
        values: 1x3 stale
      - series: stallscope_incident_info{namespace="ml",pod="p1",instance="b:9828",deployment="m",run="r",incident="2",verdict="step_skew",confidence="proved",culprits="rank9"}
        values: 1x3 stale
      - {series: 'stallscope_local_culprits{namespace="ml",pod="p0",instance="a:9828",deployment="m"}', values: 0x3}
      - {series: 'stallscope_local_culprits{namespace="ml",pod="p1",instance="b:9828",deployment="m"}', values: 1x3}
      - {series: 'stallscope_outage_timestamp_seconds{pod="p1",instance="b:9828",deployment="m",run="r",incident="2"}', values: 1x8}
    alert_rule_test:
      - eval_time: 2m
        alertname: StallscopeSkew
        exp_alerts:
          - exp_labels: {severity: critical, deployment: m, run: r, namespace: ml, pod: p1}
            exp_annotations:
              summary: "m: step_skew (proved), culprit rank9"
              description: The ranks are out of step. They hang, or give wrong outputs. Restart the deployment.
              incident_url: http://b:9828/?incident=2
              runbook_url: docs/runbook.md#stallscopeskew
      - {eval_time: 6m, alertname: StallscopeHangEnded}

  - name: a hang that no scrape saw warns, and the third within an hour pages
    interval: 1m
    input_series:
      - {series: 'stallscope_outage_timestamp_seconds{pod="p",instance="a:9828",deployment="m",run="r",incident="1",verdict="deadlock"}', values: _ 30x30}
      - {series: 'stallscope_outage_timestamp_seconds{pod="p",instance="a:9828",deployment="m",run="s",incident="2",verdict="deadlock"}', values: _x20 1190x10}
      - {series: 'stallscope_outage_timestamp_seconds{pod="p",instance="a:9828",deployment="m",run="t",incident="3",verdict="deadlock"}', values: _x25 1490x5}
    alert_rule_test:
      - eval_time: 1m
        alertname: StallscopeHangEnded
        exp_alerts:
          - exp_labels: {severity: warning, deployment: m, run: r, pod: p, instance: "a:9828", incident: "1", verdict: deadlock}
            exp_annotations:
              summary: m stopped serving (deadlock), and that is over
              description: It was ended or has recovered. Read the incident, since its cause may come again.
              incident_url: http://a:9828/?incident=1
              runbook_url: docs/runbook.md#stallscopehangended
      - {eval_time: 15m, alertname: StallscopeHangEnded}
      - {eval_time: 22m, alertname: StallscopeRestartLoop}
      - eval_time: 26m
        alertname: StallscopeRestartLoop
        exp_alerts:
          - exp_labels: {severity: critical, deployment: m, pod: p, instance: "a:9828"}
            exp_annotations:
              summary: m has hung or crashed in 3 starts within an hour
              description: Restarts do not cure it, and stallscope will soon stop ending it.
              runbook_url: docs/runbook.md#stallscoperestartloop

  - name: a wait for a trainer warns
    interval: 1m
    input_series:
      - series: stallscope_incident_info{pod="p",instance="a:9828",deployment="m",run="r",incident="1",verdict="outside_wait",confidence="suspected"}
        values: 1x3
    promql_expr_test:
      - expr: count by (alertname, pod) (ALERTS{alertstate="firing"})
        eval_time: 2m
        exp_samples: [{labels: '{alertname="StallscopeOutsideWait",pod="p"}', value: 1}]
