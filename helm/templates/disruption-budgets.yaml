{{- if .Values.disruptionBudget.enabled }}
{{- range $role := include "ekiden.components" . | splitList " " }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- include "ekiden.metadata" (list $ $role) | nindent 2 }}
spec:
  maxUnavailable: {{ toJson $.Values.disruptionBudget.maxUnavailable }}
  # Routers are unready while no decode worker is up, and must not hold up a drain then.
  unhealthyPodEvictionPolicy: AlwaysAllow
  {{- if eq (include "ekiden.nodes" (list $ $role)) "1" }}
  selector:
    matchLabels: {{- include "ekiden.selector" (list $ $role) | nindent 6 }}
  {{- else }}
  # The loss of any of its pods ends a worker.
  selector: {{- include "ekiden.anyOf" (list $ $role (print $role "-follower")) | nindent 4 }}
  {{- end }}
{{- end }}
{{- end }}
