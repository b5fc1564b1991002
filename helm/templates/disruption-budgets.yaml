{{- if .Values.disruptionBudget.enabled }}
{{- range $role := include "ekiden.roles" . | splitList " " }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- include "ekiden.metadata" (list $ $role) | nindent 2 }}
spec:
  maxUnavailable: {{ toJson $.Values.disruptionBudget.maxUnavailable }}
  # Routers are unready while no decode worker is up, and must not hold up a drain then.
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "ekiden.selector" (list $ $role) | nindent 6 }}
{{- end }}
{{- end }}
