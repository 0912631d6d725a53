# Each alert links to its entry in docs/runbook.md. Set Prometheus's external label stallscope_runbook to the address of
# your copy of that page.
groups:
  - name: stallscope
    rules:
      # This is 1 while a sidecar reports something critical: an outage, or ranks that are out of step but do not hang.
      # A sidecar older than 0.3.0 has no stallscope_outage, so its status is used instead.
      - record: stallscope:sidecar:paging
        expr: |
          max by (namespace, pod, instance, deployment) (
            stallscope_outage
            or stallscope_status{status=~"hung|crashed", deployment!=""} unless on (instance, pod) stallscope_outage
            or stallscope_status{status="degraded"} and on (instance, pod, deployment)
              stallscope_incident_info{confidence="proved", verdict=~"collective_mismatch|step_skew"}
          )

      # When a sidecar's deployment began to serve, or 0 while it does not serve.
      - record: stallscope:sidecar:serving_since
        expr: |
          (last_over_time(stallscope:sidecar:serving_since[5m]) > 0 or stallscope:sidecar:paging + time())
            and (stallscope:sidecar:paging == 0 unless on (instance, pod, deployment) stallscope_ready == 0)
          or stallscope:sidecar:paging * 0

      # These are the critical incidents. One that is reported from a culprit's node has the higher value.
      - record: stallscope:incident:paging
        expr: |
          (
            stallscope_incident_info + on (job, instance, deployment) group_left () stallscope_local_culprits
            or stallscope_incident_info
          ) and on (instance, pod, deployment) stallscope:sidecar:paging == 1
          or on (instance, pod, deployment) stallscope:sidecar:paging == 1

      # One series for each outage, whose value is the time at which it began. It keeps the labels that it began with, so
      # its alert stays the same alert through restarts, new verdicts and a sidecar that is away.
      - record: stallscope:outage:since
        expr: |
          # It goes on while its sidecar, or another node of its run, reports it,
          stallscope:outage:since > 0 and on (instance, pod, deployment) stallscope:sidecar:paging == 1
          or stallscope:outage:since > 0 and on (namespace, deployment, run) stallscope:incident:paging
          # or while its sidecar is silent or sees no vLLM that serves,
          or stallscope:outage:since > 0 and on (instance, pod) (up unless on (instance, pod) stallscope:sidecar:serving_since > 0)
          # or, once its pod is gone, until a pod of the deployment has begun to serve. If no pod is starting, it waits
          # 30 minutes for one, or 6 hours if no other replica serves.
          or (
            stallscope:outage:since{pod!=""} > 0 unless on (instance, pod) up
            unless stallscope:outage:since < on (namespace, deployment) group_left ()
              max by (namespace, deployment) (stallscope:sidecar:serving_since)
          ) and on (namespace, deployment) (
            min_over_time(stallscope:sidecar:serving_since[30m]) == 0
            or last_over_time(stallscope:sidecar:serving_since[6h])
              unless on (namespace, deployment) stallscope:sidecar:serving_since > 0
          )
          # Otherwise it has ended. That is written as 0, since a series that just stops outlives a restart of Prometheus.
          or (stallscope:outage:since > 0) * 0
          # A new one begins with any other critical incident. It does not if that incident is of an outage's own run, of
          # a restart on an outage's target, or on a new pod while an outage's pod is gone.
          or time() + 0 * topk by (namespace, deployment, run) (1,
            stallscope:incident:paging unless on (namespace, deployment, run) (
              stallscope:outage:since > 0
              or stallscope:incident:paging and on (instance, pod, deployment) stallscope:outage:since > 0
              or stallscope:incident:paging
                and on (namespace, deployment) (stallscope:outage:since > 0 unless on (instance, pod) up)
                unless on (instance, pod, deployment) max_over_time(stallscope:sidecar:serving_since[1h]) > 0
            )
          )

      # Each outage fires one of these three, by the verdict that it began with.
      - alert: StallscopeSkew
        expr: |
          group by (deployment, run, namespace, pod) (
            stallscope:outage:since{confidence="proved", verdict=~"collective_mismatch|step_skew"} > 0
          )
        labels: {severity: critical}
        annotations:
          # These three annotations describe the incident as it is now. While its sidecar does not answer, they describe
          # it as it began.
          summary: &cause >-
            {{ $only := printf "{deployment=%q,run=%q,pod=%q}" $labels.deployment $labels.run $labels.pod -}}
            {{ with print "stallscope_incident_info" $only " or on () stallscope:outage:since" $only | query -}}
            {{ with (first .).Labels }}{{ .deployment }}: {{ or .verdict "outage" }}{{ with .confidence }} ({{ . }}){{ end }},
            culprit {{ or .culprits "not known" }}{{ with .known_bug }}, known bug {{ . }}{{ end }}{{ end }}{{ end }}
          fingerprint: &fingerprint >-
            {{ $only := printf "{deployment=%q,run=%q,pod=%q}" $labels.deployment $labels.run $labels.pod -}}
            {{ with print "stallscope_incident_info" $only " or on () stallscope:outage:since" $only | query -}}
            {{ (first .).Labels.fingerprint }}{{ end }}
          incident_url: &link >-
            {{ $only := printf "{deployment=%q,run=%q,pod=%q}" $labels.deployment $labels.run $labels.pod -}}
            {{ with print "stallscope_incident_info" $only " or on () stallscope:outage:since" $only | query -}}
            {{ with (first .).Labels }}{{ or .page (print "http://" .instance) }}/{{ with .incident }}?incident={{ . }}{{ end }}{{ end }}{{ end }}
          description: The ranks are out of step, so they hang or give wrong answers. Restart vLLM, even if it still answers.
          runbook_url: '{{ or $externalLabels.stallscope_runbook "docs/runbook.md" }}#stallscopeskew'

      - alert: StallscopeRankFailed
        expr: group by (deployment, run, namespace, pod) (stallscope:outage:since{confidence="proved", verdict="rank_failed"} > 0)
        labels: {severity: critical}
        annotations:
          summary: *cause
          fingerprint: *fingerprint
          incident_url: *link
          description: One of vLLM's processes died or raised an exception. Read the culprit's lines in vLLM's log, and restart vLLM.
          runbook_url: '{{ or $externalLabels.stallscope_runbook "docs/runbook.md" }}#stallscoperankfailed'

      - alert: StallscopeHang
        expr: |
          group by (deployment, run, namespace, pod) (
            stallscope:outage:since > 0
            unless stallscope:outage:since{confidence="proved", verdict=~"collective_mismatch|step_skew|rank_failed"}
          )
        labels: {severity: critical}
        annotations:
          summary: *cause
          fingerprint: *fingerprint
          incident_url: *link
          description: >-
            {{ $only := printf "deployment=%q,namespace=%q" $labels.deployment $labels.namespace -}}
            {{ if printf "stallscope:sidecar:serving_since{%s} > 0 or stallscope_replica_status{%[1]s,status='healthy'} == 1" $only | query -}}
            Only one server or one DP replica has stopped answering. Others with the same name still serve. Read the incident for what to do.
            {{- else }}The deployment has stopped answering, although vLLM's /health may still give 200. Read the incident, and restart vLLM unless it gives another fix.{{ end }}
          runbook_url: '{{ or $externalLabels.stallscope_runbook "docs/runbook.md" }}#stallscopehang'

      - alert: StallscopeRestartLoop
        # Prometheus remembers the starts, since a replaced pod does not. Replicas that fail in the same moment are no loop.
        expr: |
          count by (deployment, namespace) (
            max by (deployment, namespace, run) (last_over_time(stallscope_outage_timestamp_seconds[1h])) > time() - 3600
          ) >= 3
          and max by (deployment, namespace) (last_over_time(stallscope_outage_timestamp_seconds[1h]))
            - min by (deployment, namespace) (last_over_time(stallscope_outage_timestamp_seconds[1h]) > time() - 3600) > 30
          and on (deployment, namespace) (stallscope_status or stallscope:outage:since > 0)
        labels: {severity: critical}
        annotations:
          summary: '{{ $labels.deployment }} has hung or crashed in {{ $value }} starts within an hour'
          description: Restarts do not help. Run `stallscope history` to see what the incidents have in common.
          runbook_url: '{{ or $externalLabels.stallscope_runbook "docs/runbook.md" }}#stallscoperestartloop'

      - alert: StallscopeReplicasLost
        # The value is the number of replicas that are left. An outage of the whole deployment has its own alert.
        expr: |
          max by (deployment, namespace, pod, instance) (
            stallscope_replicas{state="usable"}
              and ignoring (state) stallscope_replicas{state="lost"} > 0
              unless on (instance, pod, deployment) stallscope:sidecar:paging == 1
          )
        labels: {severity: warning}
        annotations:
          summary: '{{ $labels.deployment }} has lost a DP replica, and has {{ $value }} left'
          # The incident has closed by now, so this leads to the web page, at the address that the incident gave.
          incident_url: >-
            {{ $only := printf "{instance=%q}" $labels.instance -}}
            {{ with print "last_over_time(stallscope_incident_info" $only "[7d]) or on () stallscope_replicas" $only | query -}}
            {{ with (first .).Labels }}{{ or .page (print "http://" .instance) }}/{{ end }}{{ end }}
          description: A DP replica hung or crashed, and stallscope took it out of service. The web page lists its incident. Plan a restart of this vLLM.
          runbook_url: '{{ or $externalLabels.stallscope_runbook "docs/runbook.md" }}#stallscopereplicaslost'

      - alert: StallscopeHangEnded
        # This covers a hang that came and went between two scrapes, and so fired no critical alert.
        expr: |
          group by (deployment, run, namespace, pod, instance, page, incident, verdict, fingerprint) (
            stallscope_outage_timestamp_seconds > time() - 600
          )
            unless on (deployment, run) stallscope_incident_info
            unless on (instance, pod, deployment) max_over_time(stallscope:sidecar:paging[11m]) == 1
        labels: {severity: warning}
        annotations:
          summary: '{{ $labels.deployment }} stopped serving ({{ $labels.verdict }}), and serves again'
          incident_url: '{{ or $labels.page (print "http://" $labels.instance) }}/?incident={{ $labels.incident }}'
          description: The deployment was restarted or has recovered. Read the incident, because the same cause may strike again.
          runbook_url: '{{ or $externalLabels.stallscope_runbook "docs/runbook.md" }}#stallscopehangended'

      - alert: StallscopeNotReady
        # It looks back ten minutes, so that a start that fails over and over counts as one long start.
        expr: |
          max by (deployment, namespace, pod, instance) (last_over_time(stallscope_ready[10m])) == 0
            and on (instance, pod) up
            unless on (instance, pod, deployment) (stallscope:sidecar:paging == 1 or stallscope:outage:since > 0)
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: '{{ $labels.deployment }} has not been ready for an hour'
          description: The deployment is still starting or is drained, and stallscope has found no hang. Read vLLM's log.
          runbook_url: '{{ or $externalLabels.stallscope_runbook "docs/runbook.md" }}#stallscopenotready'

      - alert: StallscopeOutsideWait
        expr: |
          group by (deployment, run, namespace, pod) (
            stallscope_incident_info{verdict="outside_wait"}
              unless on (instance, pod, deployment) stallscope:sidecar:paging == 1
          )
        for: 30s
        labels: {severity: warning}
        annotations:
          summary: *cause
          fingerprint: *fingerprint
          incident_url: *link
          description: The ranks wait for a process outside vLLM, such as a trainer. Check that process, since restarting vLLM alone does not help.
          runbook_url: '{{ or $externalLabels.stallscope_runbook "docs/runbook.md" }}#stallscopeoutsidewait'

      - alert: StallscopeStraggler
        expr: |
          group by (deployment, run, namespace, pod) (
            stallscope_incident_info{verdict="straggler"}
              unless on (instance, pod, deployment) stallscope:sidecar:paging == 1
          )
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: *cause
          fingerprint: *fingerprint
          incident_url: *link
          description: One slow rank holds the whole deployment back. Check whether its GPU is throttled or its CPU is busy.
          runbook_url: '{{ or $externalLabels.stallscope_runbook "docs/runbook.md" }}#stallscopestraggler'

      - alert: StallscopeSomeRequestsStall
        expr: |
          group by (deployment, run, namespace, pod) (
            stallscope_incident_info{verdict=~"request_stalled|frontend_stalled|requests_unanswered"}
              unless on (instance, pod, deployment) stallscope:sidecar:paging == 1
          )
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: *cause
          fingerprint: *fingerprint
          incident_url: *link
          description: Some requests are stuck while others are answered. The incident shows where they wait.
          runbook_url: '{{ or $externalLabels.stallscope_runbook "docs/runbook.md" }}#stallscopesomerequestsstall'

      - alert: StallscopeProbeMissing
        expr: stallscope_status{status="unknown"} == 1 unless on (instance, pod) stallscope:outage:since > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: 'The sidecar {{ $labels.instance }} cannot see {{ with $labels.deployment }}all of {{ . }}{{ else }}any vLLM{{ end }}'
          description: A probe is missing or a peer does not answer, so a hang may go unnoticed. Run `stallscope doctor` beside that sidecar.
          runbook_url: '{{ or $externalLabels.stallscope_runbook "docs/runbook.md" }}#stallscopeprobemissing'

      - alert: StallscopeSidecarDown
        # The second half finds sidecars that are scraped under another job's name. An outage has its own alert.
        expr: |
          (up{job="stallscope"} == 0 or up == 0 and on (job, instance) last_over_time(stallscope_build_info[1h]))
            unless on (instance, pod) stallscope:outage:since > 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: The sidecar {{ $labels.instance }} does not answer
          description: Check vLLM first, because a sidecar in a pod or under `stallscope run` exits with it. If vLLM serves, nothing is watching it.
          runbook_url: '{{ or $externalLabels.stallscope_runbook "docs/runbook.md" }}#stallscopesidecardown'

      - alert: StallscopeKnownBugUnpatched
        expr: group by (deployment, id, state, namespace, pod) (stallscope_patch{state=~"off|refused"})
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: '{{ $labels.deployment }} has the known bug {{ $labels.id }}, and its patch is {{ $labels.state }}'
          description: This vLLM can hang under some traffic. Run `stallscope patches` for the reason and a workaround.
          runbook_url: '{{ or $externalLabels.stallscope_runbook "docs/runbook.md" }}#stallscopeknownbugunpatched'
