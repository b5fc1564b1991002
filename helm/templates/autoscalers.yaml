{{- $signals := dict
  "router" "ekiden_sequences"
  "prefill" "ekiden_worker_queued_tokens"
  "decode" "ekiden_worker_pool_usage_ratio"
  "encoder" "ekiden_worker_waiting"
  "colocated" "ekiden_worker_pool_usage_ratio"
}}
{{- range $role := include "ekiden.components" . | splitList " " }}
{{- $own := get $.Values $role }}
{{- if $own.autoscaling.enabled }}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata: {{- include "ekiden.metadata" (list $ $role) | nindent 2 }}
spec:
  {{- if eq (include "ekiden.workloadKind" (list $ $role)) "LeaderWorkerSet" }}
  scaleTargetRef: {apiVersion: leaderworkerset.x-k8s.io/v1, kind: LeaderWorkerSet, name: {{ include "ekiden.leaderWorkerSetName" (list $ $role) }}}
  {{- else }}
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: {{ include "ekiden.name" $ }}-{{ $role }}}
  {{- end }}
  minReplicas: {{ int $own.replicas }}
  maxReplicas: {{ int $own.autoscaling.maxReplicas }}
  metrics:
    - type: Pods
      pods:
        metric:
          name: {{ get $signals $role }}
          {{- if eq $role "colocated" }}
          selector: {matchLabels: {role: decode}}
          {{- end }}
        target: {type: AverageValue, averageValue: {{ float64 $own.autoscaling.target | toJson | quote }}}
  behavior:
    # The requests of a worker that stops start again elsewhere, and so add to the load.
    scaleDown:
      policies:
        - {type: Pods, value: 1, periodSeconds: 60}
{{- end }}
{{- end }}
