{{- $job := printf "%s/%s" .Release.Namespace .Release.Name }}
{{- define "ekiden.monitoringMetadata" }}
{{- $ := first . }}
{{- $given := dict "labels" (deepCopy $.Values.monitoring.labels) }}
{{- merge $given (include "ekiden.metadata" (initial .) | fromYaml) (dict "labels" (last .)) | toYaml }}
{{- end }}
{{- if .Values.monitoring.serviceMonitor }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata: {{- include "ekiden.monitoringMetadata" (list . "metrics" dict) | nindent 2 }}
spec:
  selector: {{- include "ekiden.anyOf" (list . "router" "prefill" "decode" "encoder" "colocated") | nindent 4 }}
  endpoints:
    {{- range list "http" "metrics" }}
    - port: {{ . }}
      path: /metrics
      {{- if and (eq . "http") (include "ekiden.tlsSecret" (list $ "gateway")) }}
      # A pod's address is in no certificate, and no secret is sent.
      scheme: https
      tlsConfig: {insecureSkipVerify: true}
      {{- end }}
      interval: 15s
      relabelings:
        - {action: replace, targetLabel: job, replacement: {{ quote $job }}}
    {{- end }}
{{- end }}
{{- if .Values.monitoring.alerts }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata: {{- include "ekiden.monitoringMetadata" (list . "alerts" dict) | nindent 2 }}
spec: {{- .Files.Get "files/alerts.yaml" | replace `job="ekiden"` (printf "job=%q" $job) | fromYaml | toYaml | nindent 2 }}
{{- end }}
{{- if .Values.monitoring.dashboard }}
{{- /* Grafana refuses two dashboards with one uid or title, so each release has its own. */}}
{{- $dashboard := .Files.Get "files/dashboard.json" | fromJson }}
{{- $uid := print "ekiden-" (sha256sum $job | trunc 12) }}
{{- $_ := set $dashboard "uid" $uid }}
{{- $_ := set $dashboard "title" (print "Ekiden " $job) }}
{{- $_ := set (last $dashboard.templating.list) "current" (dict "text" $job "value" $job) }}
---
apiVersion: v1
kind: ConfigMap
metadata: {{- include "ekiden.monitoringMetadata" (list . "dashboard" (dict "grafana_dashboard" "1")) | nindent 2 }}
data:
  {{ $uid }}.json: {{ toJson $dashboard | quote }}
{{- end }}
