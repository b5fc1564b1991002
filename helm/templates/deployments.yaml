{{- range $component := include "ekiden.components" . | splitList " " }}
{{- if eq (include "ekiden.workloadKind" (list $ $component)) "Deployment" }}
{{- $own := get $.Values $component }}
---
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "ekiden.metadata" (list $ $component) | nindent 2 }}
spec:
  {{- if not $own.autoscaling.enabled }}
  replicas: {{ int $own.replicas }}
  {{- end }}
  progressDeadlineSeconds: {{ add $.Values.startupSeconds 600 }}
  strategy:
    {{- if $own.strategy }}
    {{- toYaml $own.strategy | nindent 4 }}
    {{- else if and (ne $component "router") (or (eq $.Values.device "cuda") ($.Values.hostNetwork).enabled) }}
    # Without a spare GPU, or a node whose ports are free, an extra pod would wait for ever.
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
    {{- else }}
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
    {{- end }}
  selector:
    matchLabels: {{- include "ekiden.selector" (list $ $component) | nindent 6 }}
  template: {{- include "ekiden.servicePod" (list $ $component dict) | nindent 4 }}
{{- end }}
{{- end }}
