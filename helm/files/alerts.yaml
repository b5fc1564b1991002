# The chart replaces the job in each selector with its release's. Elsewhere, scrape routers and workers as job ekiden.
groups:
  - name: ekiden
    rules:
      - alert: EkidenCannotServe
        expr: |
          max by (job) (ekiden_workers{job="ekiden", role="decode"}) == 0
            or absent(ekiden_workers{job="ekiden", role="decode"})
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No router reaches a decode worker, so no request is served.
      - alert: EkidenPodDown
        expr: up{job="ekiden"} == 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} gives no metrics. It is still loading its model, or it keeps failing."
      - alert: EkidenRequestsFail
        expr: |
          sum by (job) (rate(ekiden_errors_total{job="ekiden", cause!~"invalid|deadline|stalled"}[5m]))
            > 0.05 * sum by (job) (rate(ekiden_requests_total{job="ekiden"}[5m]))
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Over 5% of requests fail, from overload or for want of a worker.
      - alert: EkidenFirstTokensSlow
        expr: histogram_quantile(0.9, sum by (job, le) (rate(ekiden_ttft_seconds_bucket{job="ekiden"}[5m]))) > 10
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: A tenth of requests wait over 10 s for a token. ekiden_ttft_part_seconds says where.
      - alert: EkidenCacheTooSmall
        expr: sum by (job, role) (rate(ekiden_worker_preemptions_total{job="ekiden"}[5m])) > 0.1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The {{ $labels.role }} workers keep preempting sequences. Give them more memory or replicas.
      - alert: EkidenWorkersDoNotPair
        expr: max by (job) (ekiden_workers_refusing{job="ekiden"}) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: A worker refuses a peer. Its links in /v1/cluster say what differs.
      - alert: EkidenHandoffsFail
        expr: sum by (job) (rate(ekiden_worker_handoffs_failed_total{job="ekiden"}[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Reads of the cache from prefill workers keep failing. Check the network between workers.
      - alert: EkidenPrefillMissing
        # A cluster that never had a prefill worker is meant to be so.
        expr: |
          sum by (job) (rate(ekiden_worker_local_prefills_total{job="ekiden", reason="no_prefill_worker"}[5m])) > 0
            and on (job) max_over_time(ekiden_workers{job="ekiden", role="prefill"}[1d]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Decode workers compute long prompts themselves, as they have no prefill worker.
      - alert: EkidenRequestKillsWorkers
        expr: sum by (job) (increase(ekiden_errors_total{job="ekiden", cause="fatal"}[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: A worker died while it ran one request alone. Its last log says how.
      - alert: EkidenBitsDiffer
        expr: sum by (job) (increase(ekiden_foreign_resumptions_total{job="ekiden"}[15m])) > 0
        labels: {severity: info}
        annotations:
          summary: A stream went on under a worker with another GPU or version, so its seed may not reproduce it.
