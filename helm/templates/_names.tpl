{{/* What every object's name starts with. A release's name may have dots or a leading digit, and a Service's may not. */}}
{{- define "ekiden.name" -}}
{{- if regexMatch "^[a-z][a-z0-9-]*$" .Release.Name -}}
{{ .Release.Name }}
{{- else -}}
ekiden-{{ .Release.Name | replace "." "-" | trunc 37 }}-{{ sha256sum .Release.Name | trunc 8 }}
{{- end -}}
{{- end }}

{{/* The same in at most 32 characters, for objects whose controllers add to their names and put the result in a label. */}}
{{- define "ekiden.shortName" -}}
{{- $name := include "ekiden.name" . }}
{{- le (len $name) 32 | ternary $name (print (trunc 23 $name) "-" (sha256sum $name | trunc 8)) }}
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

{{/* Takes a map of the user's texts, and gives its entries, each after a line break. */}}
{{- define "ekiden.entries" -}}
{{- range $key, $text := . }}
{{ toJson $key }}: {{ toJson $text }}
{{- end }}
{{- end }}

{{/* Takes (list $ component), or (list $ component name) for an object that is not named after its component. */}}
{{- define "ekiden.metadata" -}}
{{- $ := first . -}}
name: {{ eq (len .) 3 | ternary (last .) (print (include "ekiden.name" $) "-" (last .)) }}
namespace: {{ quote $.Release.Namespace }}
labels:
  {{- include "ekiden.selector" (slice . 0 2) | nindent 2 }}
  app.kubernetes.io/version: {{ quote $.Chart.AppVersion }}
  app.kubernetes.io/managed-by: {{ $.Release.Service }}
  helm.sh/chart: {{ $.Chart.Name }}-{{ $.Chart.Version | replace "+" "_" }}
  {{- include "ekiden.entries" $.Values.commonLabels | replace "\n" "\n  " }}
{{- end }}
