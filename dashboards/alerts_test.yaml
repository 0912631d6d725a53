# promtool test rules dashboards/alerts_test.yaml
# These tests hold what each alert says. tests/deploy/test_outages.py holds when an outage begins and ends.
rule_files: [alerts.yaml]
evaluation_interval: 1m

tests:
  - name: a skew still gives its cause and its link while its sidecar is away
    interval: 1m
    input_series:
      - series: stallscope_incident_info{instance="a:9828",deployment="m",run="r",incident="1",verdict="step_skew",confidence="proved",culprits="rank9",known_bug="eagle-dp-dummy-run",fingerprint="0123456789ab"}
        values: 1 1 stale
      - {series: 'stallscope_outage{instance="a:9828",deployment="m"}', values: 1 1 stale}
      - {series: 'up{job="stallscope",instance="a:9828"}', values: 1 1 0x9}
    alert_rule_test:
      - {eval_time: 9m, alertname: StallscopeSidecarDown}
      - eval_time: 9m
        alertname: StallscopeSkew
        exp_alerts:
          - exp_labels: {severity: critical, deployment: m, run: r}
            exp_annotations:
              summary: "m: step_skew (proved), culprit rank9, known bug eagle-dp-dummy-run"
              description: The ranks are out of step, so they hang or give wrong answers. Restart vLLM, even if it still answers.
              fingerprint: 0123456789ab
              incident_url: http://a:9828/?incident=1
              runbook_url: docs/runbook.md#stallscopeskew

  - name: a suspected stall is critical once it is an outage, and a later verdict and fingerprint change only its words
    interval: 1m
    input_series:
      - series: stallscope_incident_info{instance="a:9828",page="https://a",deployment="m",run="r",incident="1",verdict="rank_stalled",confidence="suspected",fingerprint="aaa"}
        values: 1x3 stale
      - series: stallscope_incident_info{instance="a:9828",page="https://a",deployment="m",run="r",incident="1",verdict="rank_failed",confidence="proved",culprits="rank0",fingerprint="bbb"}
        values: _ _ _ _ 1x3
      - {series: 'stallscope_outage{instance="a:9828",deployment="m"}', values: 0 0 1x5}
    alert_rule_test:
      - {eval_time: 1m, alertname: StallscopeHang}
      - eval_time: 2m
        alertname: StallscopeHang
        exp_alerts:
          - exp_labels: {severity: critical, deployment: m, run: r}
            exp_annotations:
              summary: "m: rank_stalled (suspected), culprit not known"
              description: The deployment has stopped answering, although vLLM's /health may still give 200. Read the incident, and restart vLLM unless it gives another fix.
              fingerprint: aaa
              incident_url: https://a/?incident=1
              runbook_url: docs/runbook.md#stallscopehang
      - {eval_time: 6m, alertname: StallscopeRankFailed}
      - eval_time: 6m
        alertname: StallscopeHang
        exp_alerts:
          - exp_labels: {severity: critical, deployment: m, run: r}
            exp_annotations:
              summary: "m: rank_failed (proved), culprit rank0"
              description: The deployment has stopped answering, although vLLM's /health may still give 200. Read the incident, and restart vLLM unless it gives another fix.
              fingerprint: bbb
              incident_url: https://a/?incident=1
              runbook_url: docs/runbook.md#stallscopehang

  - name: one hung replica of two, as a pod or within DP, is not the whole deployment
    interval: 1m
    input_series:
      - {series: 'stallscope_outage{instance="a:9828",deployment="m"}', values: 1x2}
      - {series: 'stallscope_outage{instance="b:9828",deployment="m"}', values: 0x2}
      - {series: 'stallscope_outage{instance="c:9828",deployment="n"}', values: 1x2}
      - {series: 'stallscope_replica_status{instance="c:9828",deployment="n",replica="1",status="healthy"}', values: 1x2}
    alert_rule_test:
      - eval_time: 1m
        alertname: StallscopeHang
        exp_alerts:
          - exp_labels: {severity: critical, deployment: m}
            exp_annotations:
              summary: "m: outage, culprit not known"
              description: Only one server or one DP replica has stopped answering. Others with the same name still serve. Read the incident for what to do.
              fingerprint: ""
              incident_url: http://a:9828/
              runbook_url: docs/runbook.md#stallscopehang
          - exp_labels: {severity: critical, deployment: n}
            exp_annotations:
              summary: "n: outage, culprit not known"
              description: Only one server or one DP replica has stopped answering. Others with the same name still serve. Read the incident for what to do.
              fingerprint: ""
              incident_url: http://c:9828/
              runbook_url: docs/runbook.md#stallscopehang

  - name: a sidecar that is away does not mean that vLLM is up, and an hour without readiness warns
    interval: 1m
    input_series:
      - {series: 'up{job="stallscope",instance="a:9828"}', values: 0x3}
      - {series: 'up{job="stallscope",instance="b:9828"}', values: 1x70}
      - {series: 'stallscope_ready{job="stallscope",instance="b:9828",deployment="m"}', values: 0x70}
    alert_rule_test:
      - eval_time: 3m
        alertname: StallscopeSidecarDown
        exp_alerts:
          - exp_labels: {severity: warning, job: stallscope, instance: "a:9828"}
            exp_annotations:
              summary: The sidecar a:9828 does not answer
              description: Check vLLM first, because a sidecar in a pod or under `stallscope run` exits with it. If vLLM serves, nothing is watching it.
              runbook_url: docs/runbook.md#stallscopesidecardown
      - eval_time: 61m
        alertname: StallscopeNotReady
        exp_alerts:
          - exp_labels: {severity: warning, deployment: m, instance: "b:9828"}
            exp_annotations:
              summary: m has not been ready for an hour
              description: The deployment is still starting or is drained, and stallscope has found no hang. Read vLLM's log.
              runbook_url: docs/runbook.md#stallscopenotready

  - name: a stalled request warns, and a stalled API server that is hung is only critical
    interval: 1m
    input_series:
      - series: stallscope_incident_info{instance="a:9828",deployment="m",run="r",incident="1",verdict="request_stalled",confidence="suspected"}
        values: 1x8
      - series: stallscope_incident_info{instance="a:9828",deployment="n",run="s",incident="2",verdict="frontend_stalled",confidence="suspected"}
        values: 1x8
      - {series: 'stallscope_outage{instance="a:9828",deployment="n"}', values: 0 1x7}
    promql_expr_test:
      - expr: count by (alertname, deployment) (ALERTS{alertstate="firing"})
        eval_time: 7m
        exp_samples:
          - {labels: '{alertname="StallscopeSomeRequestsStall",deployment="m"}', value: 1}
          - {labels: '{alertname="StallscopeHang",deployment="n"}', value: 1}

  - name: a failed rank is critical at once, also from a sidecar that an upgrade has not reached
    interval: 1m
    input_series:
      - series: stallscope_incident_info{instance="a:9828",deployment="m",run="r",incident="1",verdict="rank_failed",confidence="proved",culprits="rank3"}
        values: 1x2
      - {series: 'stallscope_status{instance="a:9828",deployment="m",status="crashed"}', values: 1x2}
    alert_rule_test:
      - {eval_time: 1m, alertname: StallscopeHang}
      - eval_time: 1m
        alertname: StallscopeRankFailed
        exp_alerts:
          - exp_labels: {severity: critical, deployment: m, run: r}
            exp_annotations:
              summary: "m: rank_failed (proved), culprit rank3"
              fingerprint: ""
              description: One of vLLM's processes died or raised an exception. Read the culprit's lines in vLLM's log, and restart vLLM.
              incident_url: http://a:9828/?incident=1
              runbook_url: docs/runbook.md#stallscoperankfailed

  - name: the rest are never critical, and warn only when they last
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

  - name: a hang over two pods is one alert, and names the culprit's
    interval: 1m
    input_series:
      - series: stallscope_incident_info{namespace="ml",pod="p0",instance="a:9828",deployment="m",run="r",incident="1",verdict="step_skew",confidence="proved",culprits="rank9"}
        values: 1x3 stale
      - series: stallscope_incident_info{namespace="ml",pod="p1",instance="b:9828",deployment="m",run="r",incident="2",verdict="step_skew",confidence="proved",culprits="rank9"}
        values: 1x3 stale
      - {series: 'stallscope_outage{namespace="ml",pod="p0",instance="a:9828",deployment="m"}', values: 1x3 0x4}
      - {series: 'stallscope_outage{namespace="ml",pod="p1",instance="b:9828",deployment="m"}', values: 1x3 0x4}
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
              fingerprint: ""
              description: The ranks are out of step, so they hang or give wrong answers. Restart vLLM, even if it still answers.
              incident_url: http://b:9828/?incident=2
              runbook_url: docs/runbook.md#stallscopeskew
      - {eval_time: 6m, alertname: StallscopeHangEnded}

  - name: a hang that no scrape saw warns, and the third within an hour is critical
    interval: 1m
    input_series:
      - {series: 'stallscope_outage_timestamp_seconds{pod="p",instance="a:9828",deployment="m",run="r",incident="1",verdict="deadlock"}', values: _ 30x30}
      - {series: 'stallscope_outage_timestamp_seconds{pod="p",instance="a:9828",deployment="m",run="s",incident="2",verdict="deadlock"}', values: _x20 1190x10}
      - {series: 'stallscope_outage_timestamp_seconds{pod="p",instance="a:9828",deployment="m",run="t",incident="3",verdict="deadlock"}', values: _x25 1490x5}
      - {series: 'stallscope_status{pod="p",instance="a:9828",deployment="m",status="healthy"}', values: 1x30}
    alert_rule_test:
      - eval_time: 1m
        alertname: StallscopeHangEnded
        exp_alerts:
          - exp_labels: {severity: warning, deployment: m, run: r, pod: p, instance: "a:9828", incident: "1", verdict: deadlock}
            exp_annotations:
              summary: m stopped serving (deadlock), and serves again
              description: The deployment was restarted or has recovered. Read the incident, because the same cause may strike again.
              incident_url: http://a:9828/?incident=1
              runbook_url: docs/runbook.md#stallscopehangended
      - {eval_time: 15m, alertname: StallscopeHangEnded}
      - {eval_time: 22m, alertname: StallscopeRestartLoop}
      - eval_time: 26m
        alertname: StallscopeRestartLoop
        exp_alerts:
          - exp_labels: {severity: critical, deployment: m}
            exp_annotations:
              summary: m has hung or crashed in 3 starts within an hour
              description: Restarts do not help. Run `stallscope history` to see what the incidents have in common.
              runbook_url: docs/runbook.md#stallscoperestartloop

  - name: a lost replica warns with the number that are left, except during an outage
    interval: 1m
    input_series:
      - {series: 'stallscope_replicas{instance="a:9828",deployment="m",state="usable"}', values: 4 3 2 2}
      - {series: 'stallscope_replicas{instance="a:9828",deployment="m",state="lost"}', values: 0 1 2 2}
      - {series: 'stallscope_outage{instance="a:9828",deployment="m"}', values: 0 0 0 1}
      - {series: 'stallscope_incident_info{instance="a:9828",deployment="m",page="https://a"}', values: 1 stale}
    alert_rule_test:
      - {eval_time: 0m, alertname: StallscopeReplicasLost}
      - eval_time: 1m
        alertname: StallscopeReplicasLost
        exp_alerts:
          - exp_labels: {severity: warning, deployment: m, instance: "a:9828"}
            exp_annotations:
              summary: m has lost a DP replica, and has 3 left
              incident_url: https://a/
              description: A DP replica hung or crashed, and stallscope took it out of service. The web page lists its incident. Plan a restart of this vLLM.
              runbook_url: docs/runbook.md#stallscopereplicaslost
      - {eval_time: 3m, alertname: StallscopeReplicasLost}

  - name: a wait for a trainer warns
    interval: 1m
    input_series:
      - series: stallscope_incident_info{pod="p",instance="a:9828",deployment="m",run="r",incident="1",verdict="outside_wait",confidence="suspected"}
        values: 1x3
    promql_expr_test:
      - expr: count by (alertname, pod) (ALERTS{alertstate="firing"})
        eval_time: 2m
        exp_samples: [{labels: '{alertname="StallscopeOutsideWait",pod="p"}', value: 1}]
