{{/* What every object's name starts with. A release's name may have dots or a leading digit, and a Service's may not. */}}
{{- define "ekiden.name" -}}
{{- if regexMatch "^[a-z][a-z0-9-]*$" .Release.Name -}}
{{ .Release.Name }}
{{- else -}}
ekiden-{{ .Release.Name | replace "." "-" | trunc 37 }}-{{ sha256sum .Release.Name | trunc 8 }}
{{- end -}}
{{- end }}

{{/* The roles that have pods, with spaces between. */}}
{{- define "ekiden.roles" -}}
router{{ if .Values.prefill.replicas }} prefill{{ end }} decode{{ if .Values.encoder.replicas }} encoder{{ end }}
{{- end }}

{{/* Takes (list $ component). Upgrades cannot change a selector, so these must stay as they are. */}}
{{- define "ekiden.selector" -}}
{{- $ := first . -}}
app.kubernetes.io/name: ekiden
app.kubernetes.io/instance: {{ quote $.Release.Name }}
{{- with last . }}
app.kubernetes.io/component: {{ . }}
{{- end }}
{{- end }}

{{/* Takes (list $ component...), and gives a label selector for the pods of all of them. */}}
{{- define "ekiden.anyOf" -}}
matchLabels: {{- include "ekiden.selector" (list (first .) "") | nindent 2 }}
matchExpressions:
  - {key: app.kubernetes.io/component, operator: In, values: {{ rest . | toJson }}}
{{- end }}

{{/* Takes (list $ component). It ends with the labels, so that more can follow. */}}
{{- define "ekiden.metadata" -}}
{{- $ := first . -}}
name: {{ include "ekiden.name" $ }}-{{ last . }}
namespace: {{ quote $.Release.Namespace }}
labels:
  {{- include "ekiden.selector" . | nindent 2 }}
  app.kubernetes.io/version: {{ quote $.Chart.AppVersion }}
  app.kubernetes.io/managed-by: {{ $.Release.Service }}
  helm.sh/chart: {{ $.Chart.Name }}-{{ $.Chart.Version | replace "+" "_" }}
{{- end }}
