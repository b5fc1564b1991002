{{- range $role := include "ekiden.components" . | splitList " " }}
{{- if eq (include "ekiden.workloadKind" (list $ $role)) "LeaderWorkerSet" }}
{{- $own := get $.Values $role }}
{{- $nodes := include "ekiden.nodes" (list $ $role) | int }}
{{- $index := dict "fieldRef" (dict "fieldPath" "metadata.labels['leaderworkerset.sigs.k8s.io/worker-index']") }}
{{- $env := dict "EKIDEN_TP_HOSTS" $nodes "EKIDEN_TP_HOST_INDEX" $index }}
---
apiVersion: leaderworkerset.x-k8s.io/v1
kind: LeaderWorkerSet
metadata:
  {{- include "ekiden.metadata" (list $ $role (include "ekiden.leaderWorkerSetName" (list $ $role))) | nindent 2 }}
  {{- with $.Values.leaderWorkerSet.annotations }}
  annotations: {{ toJson . }}
  {{- end }}
spec:
  {{- if not $own.autoscaling.enabled }}
  replicas: {{ int $own.replicas }}
  {{- end }}
  # A leader is not ready until its followers have joined.
  startupPolicy: LeaderCreated
  rolloutStrategy:
    type: RollingUpdate
    rollingUpdateConfiguration: {{ ($own.strategy).rollingUpdate | default (dict "maxSurge" 0 "maxUnavailable" 1) | toJson }}
  leaderWorkerTemplate:
    size: {{ $nodes }}
    restartPolicy: RecreateGroupOnPodRestart
    leaderTemplate: {{- include "ekiden.servicePod" (list $ $role (dict "env" $env)) | nindent 6 }}
    workerTemplate: {{- include "ekiden.servicePod" (list $ $role (dict "env" $env "leader" "$LWS_LEADER_ADDRESS")) | nindent 6 }}
{{- end }}
{{- end }}
