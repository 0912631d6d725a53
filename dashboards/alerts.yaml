# One cause pages once. The three critical alerts have only the labels `deployment` and `run`, which all nodes share.
# Whichever fires first for a run keeps firing until the incident closes, and holds the other two back.
# Each runbook_url is relative to stallscope's repository; put the address of your copy in front.
groups:
  - name: stallscope
    rules:
      - alert: StallscopeSkew
        expr: |
          group by (deployment, run) (
            stallscope_incident_info{confidence="proved", verdict=~"collective_mismatch|step_skew"}
              unless on (deployment, run) ALERTS{alertname=~"StallscopeHang|StallscopeRankFailed"}
            or stallscope_incident_info and on (deployment, run) ALERTS{alertname="StallscopeSkew"}
          )
        labels: {severity: critical}
        annotations:
          summary: &cause >-
            {{ with printf "stallscope_incident_info{deployment=%q,run=%q}" $labels.deployment $labels.run | query -}}
            {{ with (first .).Labels }}{{ .deployment }}: {{ .verdict }} ({{ .confidence }}),
            culprit {{ or .culprits "not settled" }}{{ with .known_bug }}, known bug {{ . }}{{ end }}{{ end }}{{ end }}
          description: The ranks are out of step. They hang, or give wrong outputs. Restart the deployment.
          incident_url: &link >-
            {{ with printf "stallscope_incident_info{deployment=%q,run=%q}" $labels.deployment $labels.run | query -}}
            {{ with (first .).Labels }}{{ or .page (print "http://" .instance) }}/?incident={{ .incident }}{{ end }}{{ end }}
          runbook_url: docs/runbook.md#stallscopeskew

      - alert: StallscopeRankFailed
        expr: |
          group by (deployment, run) (
            stallscope_incident_info{confidence="proved", verdict="rank_failed"}
              unless on (deployment, run) ALERTS{alertname=~"StallscopeHang|StallscopeSkew"}
            or stallscope_incident_info and on (deployment, run) ALERTS{alertname="StallscopeRankFailed"}
          )
        labels: {severity: critical}
        annotations:
          summary: *cause
          description: A worker or an engine core died or raised. The errors of the other ranks follow from it.
          incident_url: *link
          runbook_url: docs/runbook.md#stallscoperankfailed

      - alert: StallscopeHang
        expr: |
          group by (deployment, run) (
            (stallscope_incident_info and on (job, instance, deployment) stallscope_status{status=~"hung|crashed"} == 1)
              unless on (deployment, run) ALERTS{alertname=~"StallscopeSkew|StallscopeRankFailed"}
            or stallscope_incident_info and on (deployment, run) ALERTS{alertname="StallscopeHang"}
          )
        labels: {severity: critical}
        annotations:
          summary: *cause
          description: The deployment has stopped serving, though vLLM's /health may say 200.
          incident_url: *link
          runbook_url: docs/runbook.md#stallscopehang

      - alert: StallscopeStraggler
        expr: group by (deployment, run) (stallscope_incident_info{verdict="straggler"})
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: *cause
          description: The deployment serves, at the pace of one slow rank.
          incident_url: *link
          runbook_url: docs/runbook.md#stallscopestraggler

      - alert: StallscopeSomeRequestsStall
        expr: |
          group by (deployment, run) (stallscope_incident_info{verdict=~"request_stalled|frontend_stalled"})
            unless on (deployment, run) ALERTS{alertname="StallscopeHang"}
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: *cause
          description: The deployment serves, but some requests, an API server or the DP coordinator stand still.
          incident_url: *link
          runbook_url: docs/runbook.md#stallscopesomerequestsstall

      - alert: StallscopeProbeMissing
        expr: stallscope_status{status="unknown"} == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: '{{ $labels.instance }} cannot vouch for {{ or $labels.deployment "any vLLM" }}'
          description: A probe or a peer is out of sight, so a hang may go unnoticed. Run `stallscope doctor` there.
          runbook_url: docs/runbook.md#stallscopeprobemissing

      - alert: StallscopeSidecarDown
        # The second half finds sidecars that are scraped under another job's name.
        expr: |
          up{job="stallscope"} == 0
            or (up == 0 and on (job, instance) last_over_time(stallscope_build_info[1h]))
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: The sidecar {{ $labels.instance }} does not answer
          description: vLLM is not affected, but nobody watches it.
          runbook_url: docs/runbook.md#stallscopesidecardown

      - alert: StallscopeKnownBugUnpatched
        expr: group by (deployment, id, state) (stallscope_patch{state=~"off|refused"})
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: '{{ $labels.deployment }} has the known bug {{ $labels.id }}, and its patch is {{ $labels.state }}'
          description: This release and config will hang under some traffic. `stallscope patches` gives the reason and a workaround.
          runbook_url: docs/runbook.md#stallscopeknownbugunpatched
