# One cause pages once. Of the pods that report a run's incident, the first three alerts name one: a culprit's, if they
# can. Whichever fires first keeps firing until the incident closes, and holds the other two back.
# Prometheus's external label stallscope_runbook is the address of your copy of docs/runbook.md.
groups:
  - name: stallscope
    rules:
      - record: stallscope:incident:weight
        expr: |
          stallscope_incident_info + on (job, instance, deployment) group_left () stallscope_local_culprits
            or stallscope_incident_info

      - alert: StallscopeSkew
        expr: |
          group by (deployment, run, namespace, pod) (
            topk by (deployment, run) (1, stallscope:incident:weight{confidence="proved", verdict=~"collective_mismatch|step_skew"})
              unless on (deployment, run) ALERTS{alertname=~"Stallscope(Skew|RankFailed|Hang)"}
            or stallscope_incident_info and on (deployment, run, namespace, pod) ALERTS{alertname="StallscopeSkew"}
          )
        labels: {severity: critical}
        annotations:
          summary: &cause >-
            {{ with printf "stallscope_incident_info{deployment=%q,run=%q,pod=%q}" $labels.deployment $labels.run $labels.pod | query -}}
            {{ with (first .).Labels }}{{ .deployment }}: {{ .verdict }} ({{ .confidence }}),
            culprit {{ or .culprits "not settled" }}{{ with .known_bug }}, known bug {{ . }}{{ end }}{{ end }}{{ end }}
          description: The ranks are out of step. They hang, or give wrong outputs. Restart the deployment.
          incident_url: &link >-
            {{ with printf "stallscope_incident_info{deployment=%q,run=%q,pod=%q}" $labels.deployment $labels.run $labels.pod | query -}}
            {{ with (first .).Labels }}{{ or .page (print "http://" .instance) }}/?incident={{ .incident }}{{ end }}{{ end }}
          runbook_url: '{{ or $externalLabels.stallscope_runbook "docs/runbook.md" }}#stallscopeskew'

      - alert: StallscopeRankFailed
        expr: |
          group by (deployment, run, namespace, pod) (
            topk by (deployment, run) (1, stallscope:incident:weight{confidence="proved", verdict="rank_failed"})
              unless on (deployment, run) ALERTS{alertname=~"Stallscope(Skew|RankFailed|Hang)"}
            or stallscope_incident_info and on (deployment, run, namespace, pod) ALERTS{alertname="StallscopeRankFailed"}
          )
        labels: {severity: critical}
        annotations:
          summary: *cause
          description: A worker or an engine core died or raised. The errors of the other ranks follow from it.
          incident_url: *link
          runbook_url: '{{ or $externalLabels.stallscope_runbook "docs/runbook.md" }}#stallscoperankfailed'

      - alert: StallscopeHang
        expr: |
          group by (deployment, run, namespace, pod) (
            topk by (deployment, run) (1, stallscope:incident:weight
              and on (job, instance, deployment) stallscope_status{status=~"hung|crashed"} == 1)
              unless on (deployment, run) ALERTS{alertname=~"Stallscope(Skew|RankFailed|Hang)"}
            or stallscope_incident_info and on (deployment, run, namespace, pod) ALERTS{alertname="StallscopeHang"}
          )
        labels: {severity: critical}
        annotations:
          summary: *cause
          description: The deployment has stopped serving, though vLLM's /health may say 200.
          incident_url: *link
          runbook_url: '{{ or $externalLabels.stallscope_runbook "docs/runbook.md" }}#stallscopehang'

      - alert: StallscopeRestartLoop
        expr: |
          count by (deployment, namespace, pod, instance) (
            group by (deployment, namespace, pod, instance, run) (stallscope_outage_timestamp_seconds)
          ) >= 3
        labels: {severity: critical}
        annotations:
          summary: '{{ $labels.deployment }} has hung or crashed in {{ $value }} starts within an hour'
          description: Restarts do not cure it, and stallscope will soon stop ending it.
          runbook_url: '{{ or $externalLabels.stallscope_runbook "docs/runbook.md" }}#stallscoperestartloop'

      - alert: StallscopeHangEnded
        # For a hang that came and went between two scrapes, and so paged nobody.
        expr: |
          group by (deployment, run, namespace, pod, instance, page, incident, verdict) (
            stallscope_outage_timestamp_seconds > time() - 600
          )
            unless on (deployment, run) stallscope_incident_info
            unless on (deployment, run) last_over_time(ALERTS{alertname=~"Stallscope(Skew|RankFailed|Hang)"}[1h])
        labels: {severity: warning}
        annotations:
          summary: '{{ $labels.deployment }} stopped serving ({{ $labels.verdict }}), and that is over'
          description: It was ended or has recovered. Read the incident, since its cause may come again.
          incident_url: '{{ or $labels.page (print "http://" $labels.instance) }}/?incident={{ $labels.incident }}'
          runbook_url: '{{ or $externalLabels.stallscope_runbook "docs/runbook.md" }}#stallscopehangended'

      - alert: StallscopeOutsideWait
        expr: |
          group by (deployment, run, namespace, pod) (stallscope_incident_info{verdict="outside_wait"})
            unless on (deployment, run) ALERTS{alertname="StallscopeHang"}
        for: 30s
        labels: {severity: warning}
        annotations:
          summary: *cause
          description: The ranks wait for a trainer, or for another process that is no part of vLLM.
          incident_url: *link
          runbook_url: '{{ or $externalLabels.stallscope_runbook "docs/runbook.md" }}#stallscopeoutsidewait'

      - alert: StallscopeStraggler
        expr: group by (deployment, run, namespace, pod) (stallscope_incident_info{verdict="straggler"})
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: *cause
          description: The deployment serves, at the pace of one slow rank.
          incident_url: *link
          runbook_url: '{{ or $externalLabels.stallscope_runbook "docs/runbook.md" }}#stallscopestraggler'

      - alert: StallscopeSomeRequestsStall
        expr: |
          group by (deployment, run, namespace, pod) (stallscope_incident_info{verdict=~"request_stalled|frontend_stalled"})
            unless on (deployment, run) ALERTS{alertname="StallscopeHang"}
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: *cause
          description: The deployment serves, but some requests, an API server or the DP coordinator stand still.
          incident_url: *link
          runbook_url: '{{ or $externalLabels.stallscope_runbook "docs/runbook.md" }}#stallscopesomerequestsstall'

      - alert: StallscopeProbeMissing
        expr: stallscope_status{status="unknown"} == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: '{{ $labels.instance }} cannot vouch for {{ or $labels.deployment "any vLLM" }}'
          description: A probe or a peer is out of sight, so a hang may go unnoticed. Run `stallscope doctor` there.
          runbook_url: '{{ or $externalLabels.stallscope_runbook "docs/runbook.md" }}#stallscopeprobemissing'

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
          runbook_url: '{{ or $externalLabels.stallscope_runbook "docs/runbook.md" }}#stallscopesidecardown'

      - alert: StallscopeKnownBugUnpatched
        expr: group by (deployment, id, state, namespace, pod) (stallscope_patch{state=~"off|refused"})
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: '{{ $labels.deployment }} has the known bug {{ $labels.id }}, and its patch is {{ $labels.state }}'
          description: This release and config will hang under some traffic. `stallscope patches` gives the reason and a workaround.
          runbook_url: '{{ or $externalLabels.stallscope_runbook "docs/runbook.md" }}#stallscopeknownbugunpatched'
